"""`Plan`: from a step to its batch.

There is one path. A feed turns steps into batch specs, which say what to read, and `Reader.read`
turns a spec into a batch, in this process or in a worker.
"""
