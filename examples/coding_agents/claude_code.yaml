# Trains the model inside Claude Code. See docs/how-to/coding-agents.md.
env: workspace
agent:
  # IS_SANDBOX lets root skip the permission prompts.
  command: >-
    IS_SANDBOX=1 CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_TELEMETRY=1 DISABLE_AUTOUPDATER=1
    claude --print --model agentrl --dangerously-skip-permissions --tools Bash,Read,Edit,Write
rollout:
  turns: 20
  max_new_tokens: 1024
  max_tokens: 32768
  concurrency: 8
