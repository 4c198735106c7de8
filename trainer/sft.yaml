# Supervised learning on the assistant's tokens. Pass your conversations as --data.
steps: 50
batch: 8
loss:
  name: sft
optim:
  final_lr_ratio: 0.1
  minibatch: 0
eval:
  split: 0.1
  every: 50
checkpoint:
  every: 10
