# The demo: what `agentrl train --env tools` does when it is given neither --config nor --data.
env: tools
data: extended  # the tasks of `train`, and others with parallel or chained calls
steps: 4
warm_start:
  steps: 64
  batch: 8
  final_lr_ratio: 0.1
rollout:
  max_new_tokens: 128  # for two calls in one reply
reward:
  functions: [arguments]
optim:
  lr: 1.5e-4
