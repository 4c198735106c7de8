"""OpenAI's and Anthropic's HTTP APIs, for agents under training and for `agentrl serve`.

Each API's module reads its requests into one `ChatRequest`, and writes one `Completion` back in its own form.
"""
