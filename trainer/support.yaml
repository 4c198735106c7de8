# SmolLM2 as a support agent, from 32 demonstrations and a checker. About 50 minutes on one CPU core.
env: support
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 30
batch: 16
group: 2
curriculum:
  max_group: 64  # the rarest right call is sampled about once in so many rollouts at first
  search: 0
warm_start:
  data: demonstrations
  steps: 48
  batch: 4
  lr: 1.0e-3
  final_lr_ratio: 0.1
rollout:
  turns: 4
  max_new_tokens: 64
  temperature: 1.0
optim:
  lr: 3.0e-4
  warmup: 4
  final_lr_ratio: 0.1
  minibatch: 4
loss:
  advantage: best
  max_surprise: 8
  ratio_min: 1.0  # no importance weight, which would weaken the pull back on a success that has become less likely
  ratio_max: 1.0
eval:
  data: dev  # for tuning. Use heldout once, at the end.
  every: 15
