"""Executes PTX with NumPy, as NVIDIA's PTX ISA manual defines it. What is not implemented fails loudly."""
