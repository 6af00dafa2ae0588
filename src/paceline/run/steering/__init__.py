"""Steering a live run: taking in requests, carrying them out, and answering questions."""
