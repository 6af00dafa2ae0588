"""Worker processes that prefetch batches, and the shared memory that the batches return in."""
