"""Trackers and the mirror. They only read the run folder, from a helper process."""
