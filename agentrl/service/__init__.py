"""A server for the Tinker and MinT clients."""
