"""What each op means, as primitives. This is the only place that says, and its files mirror those of the ops."""

# Each registers its own.
from quantwire_kernels.planning.lowerings import chain, embeddings, norms, quantize, scales, weights  # noqa: F401
from quantwire_kernels.planning.lowerings.base import lower_step

__all__ = ["lower_step"]
