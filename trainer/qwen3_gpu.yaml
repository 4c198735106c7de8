# Qwen3-0.6B on one GPU, shared with an SGLang server that agentrl starts. Not yet run on a GPU.
model: Qwen/Qwen3-0.6B
engine: sglang
steps: 200
batch: 16
rollout:
  max_new_tokens: 1024
  max_tokens: 4096
lora:
  rank: 0
optim:
  final_lr_ratio: 0.1
  minibatch: 0
loss:
  beta: 0.001
compute:
  device: cuda
  precision: bf16
  micro_batch_tokens: 8192
  activation_checkpointing: true
sglang:
  concurrency: 128
vllm:
  concurrency: 128
eval:
  every: 20
checkpoint:
  every: 100
