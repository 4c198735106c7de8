# Battle scripts from a model that can write code, with one revision. Not yet run on a GPU.
env: battle
model: Qwen/Qwen3-4B-Instruct-2507
engine: sglang
steps: 100
batch: 16
group: 8
battle:
  attempts: 2
  shaping: 0.2  # a signal before the first win
  workers: 8
rollout:
  turns: 2
  temperature: 1.0
  max_new_tokens: 2048
  max_tokens: 6144
lora:
  rank: 32
loss:
  name: grpo
optim:
  minibatch: 8
compute:
  device: cuda
  micro_batch_tokens: 8192
  activation_checkpointing: true
sglang:
  weights: adapter
vllm:
  weights: adapter
eval:
  every: 10
