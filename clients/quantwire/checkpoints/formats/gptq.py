"""4-bit GPTQ, in either version, with or without act order."""

from collections.abc import Iterator

from quantwire.checkpoints.formats.base import Settings, Unclaimed, matrix_shape
from quantwire.checkpoints.weights import Encoded, Weight
from quantwire_protocol.errors import ArgumentError, show

_VERSIONS = {"gptq": "gptq", "gptq_v2": "gptq-v2"}


def read(settings: Settings, tensors: Unclaimed) -> Iterator[Weight]:
    settings.choice("bits", 4)
    settings.choice("pack_dtype", "int32", default="int32")
    settings.require_empty("is_marlin_format")
    settings.require_empty("adapter")
    version = settings.choice(
        "checkpoint_format" if settings.get("checkpoint_format") else "format", *_VERSIONS, default="gptq"
    )
    blocks = settings.group("group_size")
    for module in tensors.prefixes(".qweight"):
        x, scale, zero_point = (tensors.take(f"{module}.{name}") for name in ("qweight", "scales", "qzeros"))
        words, rows = matrix_shape(x)
        if settings.get("desc_act") and f"{module}.g_idx" not in tensors.tensors:
            raise ArgumentError(f"{show(module)} has no g_idx, which desc_act requires")
        indices = tensors.group_index(f"{module}.g_idx", 8 * words, blocks)
        yield Encoded(
            f"{module}.weight",
            (rows, 8 * words),
            _VERSIONS[version],
            x,
            scale,
            zero_point,
            blocks=blocks,
            group_index=indices,
        )
