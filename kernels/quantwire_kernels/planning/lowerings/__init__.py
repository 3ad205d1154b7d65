"""What each op means, as primitives."""
