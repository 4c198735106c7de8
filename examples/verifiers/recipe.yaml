# A verifiers taskset, played by agent.py. Run it from the repository's root: see docs/how-to/other-environments.md.
agent:
  run: examples/verifiers/agent.py:run
  python: .venv-verifiers/bin/python
steps: 10
batch: 4
group: 4
rollout: {max_new_tokens: 32, concurrency: 8}  # each episode starts a process
eval: {split: 0.25}
