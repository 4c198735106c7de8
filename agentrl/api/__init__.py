"""The steps of training, for a loop of your own."""
