# GSM8K with Python in a sandbox.
env: gsm8k_python
data: hf:openai/gsm8k:main@train
steps: 100
eval:
  data: hf:openai/gsm8k:main@test
  limit: 300
