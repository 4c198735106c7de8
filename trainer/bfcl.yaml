# BFCL's multi-turn tasks, with short prompts. The default model solves few of them, so pass a larger one.
env: bfcl
env_args: {category: base, only_needed_tools: true}
steps: 20
batch: 4
rollout: {turns: 40, concurrency: 64}
