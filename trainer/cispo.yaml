# CISPO as published: group-relative advantages, in groups of one size.
group: 8
loss:
  name: cispo
  advantage: group
