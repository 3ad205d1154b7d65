"""Calls in, outputs out: all that a server or a local client needs, and no HTTP."""
