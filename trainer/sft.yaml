# Supervised learning on the assistant's tokens. Pass your conversations as --data.
steps: 50
batch: 8
warm_start:
  steps: 0
loss:
  name: sft
optim:
  lr: 1.0e-3  # for LoRA; full weights need about 1e-5
  final_lr_ratio: 0.1
  minibatch: 0
eval:
  split: 0.1
  every: 50
checkpoint:
  every: 10
