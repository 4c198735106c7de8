# ScaleRL's loss. For its curriculum too, add --curriculum.retire 0.9.
loss:
  name: cispo
  average: groups
  scale: batch
curriculum:
  drop_equal: true
