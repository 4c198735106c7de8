# Small repair and shell tasks, which datasets/generate_workspace.py writes. See docs/how-to/workspaces.md.
env: workspace
