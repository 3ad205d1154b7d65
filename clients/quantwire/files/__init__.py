"""`quantwire apply`: streams a file through a server, a few pieces at a time."""
