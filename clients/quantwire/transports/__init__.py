"""A transport takes a call and returns its outputs."""
