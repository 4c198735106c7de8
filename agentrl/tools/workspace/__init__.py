"""Tasks in Harbor's layout: a private workspace for each episode, the model's tools in it, and the task's tests."""
