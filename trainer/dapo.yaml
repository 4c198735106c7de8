# DAPO: a higher upper clip, a mean over tokens, no KL, and groups of equal rewards replaced by new ones.
loss:
  name: grpo
  epsilon_high: 0.28
  average: tokens
curriculum:
  refill: 2
