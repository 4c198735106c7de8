# Short sums from reasoning-gym. The warm start teaches the answer's tags.
env: reasoning
env_args:
  generator: chain_sum
  config: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
  system_prompt: direct
steps: 10
rollout: {max_new_tokens: 32}
warm_start: {steps: 4}
