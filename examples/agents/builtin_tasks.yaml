# The defaults, with the episodes played by builtin_tasks.py. Run it from the repository's root.
agent:
  run: examples/agents/builtin_tasks.py:run
reward:
  functions: [progress, unfinished, malformed]  # those of --env tools
