"""The Triton back end: one fused kernel, specialised for each pass."""
