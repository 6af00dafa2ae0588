"""`paceline debug`: make a step again, and find the operation and the samples that broke it."""
