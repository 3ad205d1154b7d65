# Written by `make generate` from the ops' models. Do not edit.
"""The steps of a chain, such as `ops.LayerNorm(weight=w)`. Each takes its op's arguments."""

from quantwire_protocol.ops import (
    Binarize,
    Cast,
    Chain,
    DecodeWeight,
    Dequantize,
    DequantizeLinear,
    DequantizeRange,
    DynamicQuantize,
    EncodeWeight,
    L2Normalize,
    LayerNorm,
    PerChannelScale,
    QuantizeLinear,
    QuantizeRange,
    RmsNorm,
    Scale,
    Stats,
    TruncateDim,
)

__all__ = [
    "Binarize",
    "Cast",
    "Chain",
    "DecodeWeight",
    "Dequantize",
    "DequantizeLinear",
    "DequantizeRange",
    "DynamicQuantize",
    "EncodeWeight",
    "L2Normalize",
    "LayerNorm",
    "PerChannelScale",
    "QuantizeLinear",
    "QuantizeRange",
    "RmsNorm",
    "Scale",
    "Stats",
    "TruncateDim",
]
