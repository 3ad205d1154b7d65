"""`quantwire apply`: streams a file through an op, a few pieces at a time."""
