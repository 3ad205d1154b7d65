"""Lowers ops to passes over memory, and runs the passes on a back end. Knows nothing of HTTP."""
