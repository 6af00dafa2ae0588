"""`Plan`: from a step to its batch.

There is one path. A feed turns steps into jobs, which say what to read; `Reader.read` turns a job
into a batch, in this process or in a worker.
"""
