"""Which samples every step holds: `Plan`, and the feeds behind it."""
