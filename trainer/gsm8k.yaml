# GSM8K with the calculator.
env: gsm8k
data: hf:openai/gsm8k:main@train
steps: 100
eval:
  data: hf:openai/gsm8k:main@test
  limit: 300
