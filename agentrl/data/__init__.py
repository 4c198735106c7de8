"""From the user's files, in any known format, to tasks."""
