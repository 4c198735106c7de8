# The settings of MiniMind's agent RL. Pass --model with a MiniMind model in transformers' format, and
# --trust_remote_code if it is of MiniMind's own class. --reward.model null goes without the reward model.
steps: 1000
batch: 2
group: 4
rollout:
  turns: 3
  temperature: 0.8
  thinking: 0.1
  max_new_tokens: 768
  max_tokens: 2500
lora:
  rank: 0
optim:
  lr: 3.0e-7
  warmup: 0
  final_lr_ratio: 0.1
  beta2: 0.999
loss:
  name: cispo
  advantage: group
  beta: 0.1
  scale: group
  average: episodes
compute:
  micro_batch_tokens: 4096
  offload: reward_model
reward:
  terms: [format, repetition, unfinished, calls, match, answer, length, thinking]
  clip: 3.0
  model: internlm/internlm2-1_8b-reward
eval:
  every: 100
checkpoint:
  every: 250
