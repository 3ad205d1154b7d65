"""The steps of a chain, such as `ops.LayerNorm(weight=w)`. Each takes its op's arguments."""

from quantwire_protocol.ops import *  # noqa: F403 (so that a new op needs no line here)
