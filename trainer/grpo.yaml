# GRPO as in DeepSeekMath: the clipped surrogate, a mean over episodes, and a KL in the loss.
loss:
  name: grpo
  beta: 0.04
  average: episodes
