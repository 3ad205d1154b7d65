"""Sends distilgpt2's real activations through its own layer norm and a per-channel scale, and compares with torch.

pip install transformers && python examples/distilgpt2_layer_norm.py [URL]
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

from quantwire import Client

NAME = "distilbert/distilgpt2"
TEXT = "A weather station on the ridge sends its readings down the valley once a minute, rain or shine."

model = AutoModel.from_pretrained(NAME).eval().requires_grad_(False)
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt")
activations = model(**tokens, output_hidden_states=True).hidden_states[3]
norm = model.h[3].ln_1
scales = 1 / norm(activations).abs().amax((0, 1))

with Client(*sys.argv[1:]) as qw:
    normalized = qw.layer_norm(activations, norm.weight, norm.bias, epsilon=norm.eps)
    scaled = qw.per_channel_scale(normalized, scales)

torch.testing.assert_close(normalized, norm(activations))
assert torch.equal(scaled, normalized * scales)
print(f"{list(activations.shape)} matches torch; largest difference {(normalized - norm(activations)).abs().max():.1e}")
