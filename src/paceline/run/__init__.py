"""The live run: steps, checkpoints, steering and ranks."""
