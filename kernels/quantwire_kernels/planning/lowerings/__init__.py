"""What each op means, as primitives. This is the only place that says, and its files mirror those of the ops."""

from quantwire_kernels.planning.lowerings import chain, norms, quantize, scales  # noqa: F401 (each registers its own)
from quantwire_kernels.planning.lowerings.base import lower_step

__all__ = ["lower_step"]
