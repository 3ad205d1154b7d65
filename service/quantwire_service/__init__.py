"""The HTTP server around the kernels."""
