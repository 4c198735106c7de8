"""What a run shows while it goes: progress, metrics, warnings, transcripts and trackers."""
