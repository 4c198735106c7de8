"""What is done with a stored run: its report, the comparison of runs, their server, replay and export."""
