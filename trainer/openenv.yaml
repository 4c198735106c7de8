# The server of examples/openenv, which must be running. See docs/how-to/other-environments.md.
env: openenv
env_args: {url: "http://127.0.0.1:8000", success_reward: 1.0}
steps: 10
batch: 8
rollout: {turns: 3, concurrency: 64}
