"""FP8 with a scale for each block, as DeepSeek and Qwen publish it."""

from collections.abc import Iterator

from quantwire.checkpoints.formats.base import Settings, Unclaimed, matrix_shape
from quantwire.checkpoints.weights import Encoded, Weight


def read(settings: Settings, tensors: Unclaimed) -> Iterator[Weight]:
    settings.choice("fmt", "e4m3", default="e4m3")
    blocks = settings.block("weight_block_size")
    tensors.drop(".input_scale", ".activation_scale")
    for name in tensors.prefixes("_scale_inv"):
        x, scale = tensors.take(name), tensors.take(f"{name}_scale_inv")
        yield Encoded(name, matrix_shape(x), "fp8-block", x, scale, blocks=blocks)
