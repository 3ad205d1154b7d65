"""SmoothQuant-style W8A8 preparation of the first MLP layer in one distilgpt2 block.

A few activation channels are far larger than the rest, and one int8 scale for the tensor wastes its steps on them.
Dividing each channel by a factor, and multiplying the weight's rows by it, evens them out and keeps the product.

    pip install transformers && python examples/smoothquant.py [URL]
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

from quantwire import Client, ops

NAME = "distilbert/distilgpt2"
CALIBRATION = "The ferry left at dawn with forty passengers, two trucks and a crate of oranges bound for the island."
TEXT = "Nobody in the workshop could say who had moved the lathe, or why the floor was covered in brass shavings."

model, tokenizer = AutoModel.from_pretrained(NAME).eval().requires_grad_(False), AutoTokenizer.from_pretrained(NAME)
norm, weight = model.h[3].ln_2, model.h[3].mlp.c_fc.weight  # [in, out]
seen = []
norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
for text in (CALIBRATION, TEXT):
    model(**tokenizer(text, return_tensors="pt"))
calibration, x = seen
exact = norm(x) @ weight


def relative_error(qw, peaks, smoothing):
    # Offline: the weight, with a scale for each output channel.
    steps = [ops.PerChannelScale(scales=smoothing), ops.DynamicQuantize()]
    weight_int8, weight_scale = qw.chain(weight.T, steps)
    # For each batch: norm, smoothing and quantization in one pass.
    scale = float((peaks / smoothing).max() / 127)
    steps = [
        ops.LayerNorm(weight=norm.weight, bias=norm.bias, epsilon=norm.eps),
        ops.PerChannelScale(scales=1 / smoothing),
        ops.QuantizeLinear(scale=scale),
    ]
    product = (qw.chain(x, steps).int() @ weight_int8.int().T) * scale * weight_scale.T
    return float((product - exact).norm() / exact.norm())


with Client(*sys.argv[1:]) as qw:
    steps = [ops.LayerNorm(weight=norm.weight, bias=norm.bias, epsilon=norm.eps), ops.Stats()]
    least, greatest, _, _ = qw.chain(calibration, steps)
    peaks = torch.maximum(-least, greatest)
    least, greatest, _, _ = qw.stats(weight, axis=0)
    plain = relative_error(qw, peaks, torch.ones_like(peaks))
    smoothed = relative_error(qw, peaks, (peaks / torch.maximum(-least, greatest)).sqrt())

print(f"relative error of the int8 product: {plain:.1%} plain, {smoothed:.1%} smoothed")
assert smoothed < min(plain, 0.05)
