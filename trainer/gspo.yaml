# GSPO: whole episodes are clipped, by the geometric mean of their ratios. The bounds are the paper's.
loss:
  name: gspo
  epsilon_low: 3.0e-4
  epsilon_high: 4.0e-4
  average: episodes
