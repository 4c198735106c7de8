# GSM8K with Python in a sandbox. The default model is too small to solve much of it: pass a larger one as --model.
env: gsm8k_python
data: hf:openai/gsm8k:main@train
steps: 100
batch: 16
rollout:
  turns: 4
  max_new_tokens: 256
warm_start:
  steps: 20
  lr: 5.0e-4
optim:
  lr: 1.0e-4
eval:
  data: hf:openai/gsm8k:main@test
  limit: 300
