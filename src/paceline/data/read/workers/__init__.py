"""Worker processes that prefetch batches, and the shared memory that the batches return in."""

from paceline.data.read.workers.main_guard import check_main_guard as check_main_guard
