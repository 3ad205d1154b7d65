"""Admits calls and runs them, and keeps the server's state. Knows nothing of HTTP."""
