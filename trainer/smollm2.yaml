# A 135M model, which is quick but can't call tools until a warm start has shown it how. Plain CISPO at fixed rates.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 13
batch: 24
group: 8
warm_start:
  steps: 8
  batch: 7  # about one demonstration for each tool, and one without a call
  lr: 2.0e-3
rollout: {turns: 3, temperature: 0.8, max_new_tokens: 96, max_tokens: 2048}
curriculum: {row_hints: false}
reward:
  terms: [format, repetition, unfinished, calls, match, answer, length, thinking]  # for --env tools
  clip: 3.0
loss:
  advantage: group
optim:
  lr: 2.5e-4  # at 8e-4 the policy stops calling tools
  target_kl: null
  final_lr_ratio: 0.2
  minibatch: 6
eval: {every: 20}
local: {repeatable: true, cache_tokens: 16384}
