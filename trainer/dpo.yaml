# Direct preference optimisation. Pass your pairs as --data; agentrl export makes them from a run.
steps: 20
batch: 8
loss:
  name: dpo
  beta: 0.1
optim:
  minibatch: 0
eval:
  split: 0.1
  every: 10
