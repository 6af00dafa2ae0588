"""Steering a live run: requests, signals, and the settings that `set` changes."""
