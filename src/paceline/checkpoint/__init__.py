"""Checkpoints: encoding the state, saving it asynchronously, and restoring it in place."""
