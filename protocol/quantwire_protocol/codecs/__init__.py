"""Bytes to calls, and outputs to bytes."""
