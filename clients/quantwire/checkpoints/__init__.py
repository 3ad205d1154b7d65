"""Converts Hugging Face checkpoint folders. It names, routes and writes tensors, and ops do the arithmetic."""
