env: tools
env_args: {}
engine: local
model: base
trust_remote_code: false
data: v4-agent.jsonl
max_tasks: 100000
tools: []
mix: []
template: null
out: null
resume: false
dry_run: false
debug: false
show_sample: false
track: []
seed: 0
steps: 1
batch: 1
group: 3
columns:
  prompt: null
  answer: null
  aliases: null
  reply: null
agent:
  run: v5-agent.py:run
  command: null
  python: null
rollout:
  turns: 10
  temperature: 1.0
  max_new_tokens: 90
  max_tokens: 8192
  skip_long: 0.4
  observation_chars: 2048
  thinking: 0.1
  staleness: 0
  concurrency: null
  timeout: 600.0
  partial: 0.0
curriculum:
  refill: 0
  drop_equal: false
  retire: null
  solved_reward: null
  max_group: null
  search: 0
  hint: null
  row_hints: true
tool:
  builtin: true
  timeout: 10.0
  workers: 4
  mcp_shared: false
  mcp_instructions: true
  try_all: false
sandbox:
  backend: bubblewrap
  timeout: 5.0
  memory_mb: 512
  processes: 1
battle:
  battles: 10
  attempts: 1
  shaping: 0.0
  workers: 1
  command: null
  timeout: 300.0
reward:
  functions: []
  terms: null
  weights: {}
  checker: auto
  clip: null
  model: null
  trust_remote_code: false
  skip_unfinished: false
  batch: 8
judge:
  url: null
  key_env: null
  concurrency: 16
  model: null
  rubric: null
  mode: score
  max_new_tokens: 4096
user:
  url: null
  key_env: null
  concurrency: 16
  model: null
  temperature: 0.7
  max_new_tokens: 512
api:
  url: null
  key_env: null
  concurrency: 16
  retries: 4
  timeout: 300.0
loss:
  name: cispo
  advantage: null
  ratio_min: 0.0
  ratio_max: 5.0
  epsilon_low: 0.2
  epsilon_high: 0.2
  ratio: auto
  correction_max: 2.0
  beta: 0.0
  kl: loss
  entropy: 0.0
  scale: group
  credit: episode
  average: tokens
  moe_aux: null
  max_surprise: null
critic:
  model: null
  lr: 0.01
  weight: 0.1
  warmup: 0
  clip: 0.5
  gamma: 1.0
  lam: 0.95
  whiten: true
  bootstrap: true
teacher:
  url: null
  key_env: null
  concurrency: 16
  model: null
  kl_weight: 1.0
  reward_weight: null
optim:
  lr: auto
  target_kl: 1.0
  warmup: 2
  final_lr_ratio: 0.5
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.0
  max_grad_norm: 1.0
  epochs: 1
  minibatch: 4
lora:
  rank: 1
  alpha: 32.0
  experts: false
  quantize: null
compute:
  device: auto
  precision: auto
  micro_batch_tokens: 1024
  activation_checkpointing: false
  offload: []
  flex_attention: true
  compile: false
parallel:
  mode: ddp
  timeout: 120.0
  launcher: torchrun
  workers: null
  address: null
  restarts: 3
warm_start:
  steps: 0
  data: null
  batch: 7
  lr: auto
  final_lr_ratio: 0.5
eval:
  data: heldout
  split: 0.0
  every: 0
  limit: null
  patience: null
checkpoint:
  every: 5
  keep: 3
tracking:
  online: false
  project: agentrl
  sample_every: 10
local:
  concurrency: 256
  draft_tokens: 12
  repeatable: null
  cache_tokens: 16384
sglang:
  url: null
  servers: null
  weights: disk
  memory: 0.4
  take_turns: false
  python: null
  args: []
  weights_dir: null
  concurrency: 64
  timeout: 600.0
  patience: 300.0
  retries: 3
vllm:
  url: null
  servers: null
  weights: disk
  memory: 0.4
  take_turns: false
  python: null
  args: []
  weights_dir: null
  concurrency: 64
  timeout: 600.0
  patience: 300.0
  retries: 3
