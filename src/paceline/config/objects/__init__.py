"""From a checked `Config` to live objects, and training with them."""
