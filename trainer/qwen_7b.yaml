# A 7B model on 8 GPUs of 80 GB, each shared by a rank and an SGLang server.
# Not yet run on GPUs: see docs/how-to/scaling.md.
#   torchrun --nproc-per-node 8 -m agentrl train --config qwen_7b --data YOURS --out RUN
model: Qwen/Qwen2.5-7B-Instruct
engine: sglang
steps: 200
batch: 32
group: 5
rollout:
  temperature: 1.0
  max_new_tokens: 4096
  max_tokens: 8192  # 4,096 for the prompt, and as many for replies and observations
lora:
  rank: 0
optim:
  lr: 1.0e-6
  warmup: 0
  final_lr_ratio: 1.0
  minibatch: 0
loss:
  name: grpo
  beta: 0.001
compute:
  device: cuda
  precision: bf16
  micro_batch_tokens: 16384
  activation_checkpointing: true
  offload: reference
parallel:
  mode: fsdp
sglang:
  take_turns: true
vllm:
  take_turns: true
checkpoint:
  every: 50
