"""The other servers. Each does the same job: layer norm of float32 [rows, 4096] with a resident weight and bias."""

import numpy as np

WIDTH = 4096
WEIGHT = np.linspace(0.5, 1.5, WIDTH, dtype=np.float32)
BIAS = np.linspace(-1, 1, WIDTH, dtype=np.float32)
OTHER_WIDTH = 3584
"""Triton server and Quantwire also take this one, with the start of each."""
_PARAMETERS = {width: (WEIGHT[:width], BIAS[:width]) for width in (WIDTH, OTHER_WIDTH)}


def layer_norm(x):
    """Torch's kernel, which is the fastest that a peer's author could call."""
    import torch

    width = x.shape[1] if x.ndim == 2 else WIDTH
    weight, bias = _PARAMETERS[width]
    return torch.nn.functional.layer_norm(
        torch.from_numpy(x).view(-1, width), (width,), torch.from_numpy(weight), torch.from_numpy(bias)
    ).numpy()
