# Trains the model inside mini-swe-agent. See docs/how-to/coding-agents.md.
env: workspace
agent:
  # The variables skip its first-run questions, its prices, and the download of those.
  command: >-
    MSWEA_CONFIGURED=1 MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True
    mini --yolo --exit-immediately --model openai/agentrl --task={instruction}
rollout:
  turns: 20
  max_new_tokens: 1024
  max_tokens: 32768
  concurrency: 8
