# What `agentrl train` does with no recipe: about 15 minutes on 2 CPU cores. Copy it to start your own.
env: tools
engine: local
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 12
batch: 20
group: 10  # rollouts that agree cost nothing more, and a large group finds rare successes
warm_start:
  steps: 8
  batch: 7  # about one demonstration for each tool, and one without a call
  lr: 2.0e-3
  final_lr_ratio: 0.5
rollout:
  temperature: 0.8
  max_new_tokens: 96
lora:
  rank: 16
optim:
  lr: 2.5e-4  # at 8e-4 the policy stops calling tools
  warmup: 2
  final_lr_ratio: 0.2
  minibatch: 5  # sampling is cheapest in large batches, and learning fastest in small ones
loss:
  name: cispo
  beta: 0.0
eval:
  every: 12
