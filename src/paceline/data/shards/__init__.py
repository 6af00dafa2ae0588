"""What is behind `Shards`: files, their indexes, and a cache of blocks. It needs the extra.

It lies outside `sources` so that the search for generators and changes stays out of its caches.
"""
