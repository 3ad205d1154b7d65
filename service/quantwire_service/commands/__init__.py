"""`quantwire-server` and `quantwire-ray`."""
