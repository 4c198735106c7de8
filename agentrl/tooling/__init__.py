"""Tool plugins: loading, argument checks and execution."""
