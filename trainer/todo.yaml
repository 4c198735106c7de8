# The stateful example, with credit for each turn.
env: todo
steps: 10
batch: 8
loss:
  credit: turn
