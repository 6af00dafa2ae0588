"""From the samples of a step to its batch: seeding, reading, and worker processes."""
