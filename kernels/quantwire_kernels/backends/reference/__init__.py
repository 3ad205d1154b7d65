"""Each primitive in plain torch, on any device.

This is the oracle for the tuned back ends, and the path for the float64 and integer work that they lack.
"""

from quantwire_kernels.backends.reference.memory import Memory, as_torch
from quantwire_kernels.backends.reference.passes import run_pass

__all__ = ["Memory", "as_torch", "run_pass"]
