# The stateful example. Two requests take four replies.
env: todo
steps: 10
batch: 8
warm_start:
  steps: 6
  batch: 4
rollout:
  turns: 5
  max_new_tokens: 48
optim:
  minibatch: 4
loss:
  credit: turn
