"""The ops that take a weight into and out of the formats of checkpoints."""

from quantwire_kernels.planning.lowerings.weights import decode, encode  # noqa: F401 (each registers its own)
