"""The journal's events, and what they do to a run, live or not."""
