"""Files, processes, time limits, secrets and serving HTTP. Nothing here knows of models or training."""
