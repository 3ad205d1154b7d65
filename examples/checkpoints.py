"""Turns weights in three checkpoint formats into bfloat16, and compares each with the same decoding in torch.

The weights are random, laid out as each format stores them.

    python examples/checkpoints.py [URL]
"""

import sys

import torch

from quantwire import Client

torch.manual_seed(0)
qw = Client(*sys.argv[1:])


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()


# FP8 with a float32 scale for each 128 x 128 block. 576 rows leave a short last block.
weight, weight_scale_inv = torch.randn(576, 256).to(torch.float8_e4m3fn), torch.rand(5, 2)
y = qw.dequantize_linear(weight, weight_scale_inv, block_size=[128, 128], out_dtype="bfloat16")
spread = weight_scale_inv.repeat_interleave(128, 0)[:576].repeat_interleave(128, 1)
assert torch.equal(y, (weight.float() * spread).bfloat16())

# MXFP4: 16 bytes hold a block of 32 values, and each block has a power of two, stored as a uint8.
blocks, scales = torch.randint(256, (64, 8, 16), dtype=torch.uint8), torch.randint(120, 130, (64, 8), dtype=torch.uint8)
y = qw.dequantize_linear(
    blocks.flatten(-2),
    scales,
    x_dtype="float4_e2m1fn",
    scale_dtype="float8_e8m0fnu",
    block_size=32,
    out_dtype="bfloat16",
)
magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
values = torch.cat([magnitudes, -magnitudes])[nibbles(blocks)]
assert torch.equal(y, torch.ldexp(values, scales.int()[..., None] - 127).flatten(-2).bfloat16())

# compressed-tensors, symmetric int4: eight values to an int32, each stored plus 8, with a scale for each 128.
weight_packed, weight_scale = torch.randint(-(2**31), 2**31, (64, 32), dtype=torch.int32), torch.rand(64, 2).bfloat16()
y = qw.dequantize_linear(weight_packed, weight_scale, zero_point=8, x_dtype="uint4", block_size=128)
values = nibbles(weight_packed.view(torch.uint8)) - 8
assert torch.equal(y, (values * weight_scale.float().repeat_interleave(128, 1)).bfloat16())

print("FP8, MXFP4 and compressed-tensors int4 all match torch bit for bit")
