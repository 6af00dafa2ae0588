"""What a plan can read: arrays, datasets, streams and episodes."""
