"""4-bit AWQ in its GEMM layout."""

from collections.abc import Iterator

from quantwire.checkpoints.formats.base import Settings, Unclaimed, matrix_shape
from quantwire.checkpoints.weights import Encoded, Weight


def read(settings: Settings, tensors: Unclaimed) -> Iterator[Weight]:
    settings.choice("bits", 4)
    settings.choice("zero_point", True, default=True)
    for name in ("version", "format", "checkpoint_format"):
        settings.choice(name, "gemm", default="gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.refusal("backend", "AutoAWQ's layout")
    blocks = settings.group("group_size")
    for module in tensors.prefixes(".qweight"):
        x, scale, zero_point = (tensors.take(f"{module}.{name}") for name in ("qweight", "scales", "qzeros"))
        width, words = matrix_shape(x)
        yield Encoded(f"{module}.weight", (8 * words, width), "awq", x, scale, zero_point, blocks=blocks)
