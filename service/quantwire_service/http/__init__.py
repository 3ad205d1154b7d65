"""From requests to calls, and from outputs to replies."""
