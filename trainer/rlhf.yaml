# Single-turn PPO on open prompts. As it stands, it teaches cheerful replies: pass your own --data and --reward.model.
env: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 16
batch: 16
group: 2
show_sample: true
rollout:
  turns: 1
  temperature: 0.8
  max_new_tokens: 48
  thinking: 0.0
compute:
  offload: reward_model
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  skip_unfinished: true  # so a reply that never ends gets just -1
loss:
  name: ppo
  advantage: gae
  beta: 0.1
  kl: reward
critic:
  warmup: 1
  lr: 0.03  # this and the clip are large, since scores span -5 to 5
  clip: 2.0
  bootstrap: false  # the -1 is final
optim:
  lr: 3.0e-4
  final_lr_ratio: 0.2
  minibatch: 8
eval:
  split: 0.1
  every: 8
tracking:
  sample_every: 1
