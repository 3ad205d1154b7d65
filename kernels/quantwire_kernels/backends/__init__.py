"""Runs plans. A back end implements the primitives and never sees an op."""
