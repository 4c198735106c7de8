# Battle scripts on a CPU. The warm start shows three poor scripts for each good one, and GRPO finds out which win.
env: battle
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 12
batch: 8
group: 8
warm_start:
  data: demonstrations
  steps: 24
  batch: 8
  lr: 2.0e-3
rollout:
  turns: 1
  temperature: 1.0
  max_new_tokens: 256
loss:
  name: grpo
  average: episodes  # by tokens, the long kiting script would outweigh the others
optim:
  lr: 3.0e-4
  final_lr_ratio: 0.2
