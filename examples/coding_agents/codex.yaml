# Trains the model inside Codex. See docs/how-to/coding-agents.md.
env: workspace
agent:
  # The workspace is its sandbox, and its own can't start in there.
  command: >-
    codex exec --dangerously-bypass-approvals-and-sandbox --skip-git-repo-check --model agentrl
    -c model_provider=agentrl
    -c 'model_providers.agentrl={name="agentrl", base_url="{base_url}", env_key="OPENAI_API_KEY", wire_api="responses"}'
    -c check_for_update_on_startup=false -c analytics.enabled=false -c features.plugins=false
rollout:
  turns: 20
  max_new_tokens: 1024
  max_tokens: 32768
  concurrency: 8
