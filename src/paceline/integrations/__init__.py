"""Ways into paceline from other libraries. Each needs its own extra."""
