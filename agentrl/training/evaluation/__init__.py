"""Measures accuracy on held-out tasks (`agentrl eval`), and checks chat templates (`agentrl audit`)."""
