"""`make bench`. Each module has `measure(data)`, which yields tables."""
