# PPO with a value head on the policy. For a separate critic, add --critic.model policy.
loss:
  name: ppo
  advantage: gae  # so the critic stays under a loss of your own
critic:
  warmup: 1
  lam: 1.0  # a call decides a reward that comes dozens of tokens later, which a young critic can't carry back
  clip: 1.0  # as large as a success
