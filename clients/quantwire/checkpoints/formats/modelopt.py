"""NVFP4 as NVIDIA's ModelOpt exports it."""

from collections.abc import Iterator

from quantwire.checkpoints.formats.base import Settings, Unclaimed, matrix_shape
from quantwire.checkpoints.weights import Encoded, Weight


def read(settings: Settings, tensors: Unclaimed) -> Iterator[Weight]:
    settings.choice("quant_algo", "nvfp4")
    settings.choice("group_size", 16, default=16)
    tensors.drop(".input_scale", ".k_scale", ".v_scale")
    for name in tensors.prefixes("_scale_2"):
        x, scale = tensors.take(name), tensors.take(f"{name}_scale")
        rows, pairs = matrix_shape(x)
        yield Encoded(
            name, (rows, 2 * pairs), "modelopt-nvfp4", x, scale, global_scale=tensors.number(f"{name}_scale_2")
        )
