# Direct preference optimisation. Pass your pairs as --data; agentrl export makes them from a run.
steps: 20
batch: 8
warm_start:
  steps: 0
loss:
  name: dpo
  beta: 0.1
optim:
  lr: 2.5e-4  # for LoRA; full weights need about 5e-7
  minibatch: 0
eval:
  split: 0.1
  every: 10
