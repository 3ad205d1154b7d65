"""The other servers. Each does the same job: layer norm of float32 [rows, 4096] with a resident weight and bias."""

import numpy as np

WIDTH = 4096
WEIGHT = np.linspace(0.5, 1.5, WIDTH, dtype=np.float32)
BIAS = np.linspace(-1, 1, WIDTH, dtype=np.float32)


def layer_norm(x):
    """Torch's kernel, which is the fastest that a peer's author could call."""
    import torch

    weight, bias = torch.from_numpy(WEIGHT), torch.from_numpy(BIAS)
    return torch.nn.functional.layer_norm(torch.from_numpy(x).view(-1, WIDTH), (WIDTH,), weight, bias).numpy()
