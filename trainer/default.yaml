# The main settings, at their defaults. Copy it to start your own.
env: tools
engine: local
model: ibm-granite/granite-4.0-350m
steps: 24
batch: 16
rollout:
  turns: 10
  temperature: 1.0
  max_new_tokens: 512
lora:
  rank: 16
optim:
  lr: auto
  target_kl: 1.0
  minibatch: 4  # sampling is cheapest in large batches, and learning fastest in small ones
loss:
  name: cispo
