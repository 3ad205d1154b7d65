"""compressed-tensors, which llm-compressor writes and vLLM and transformers load. It is read and written."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from quantwire.checkpoints.formats.base import Settings, Unclaimed, matrix_shape
from quantwire.checkpoints.weights import Encoded, Weight
from quantwire_protocol.dtypes import BITS, INTEGERS
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import MAIN_OUTPUT, WHOLE, Blocks
from quantwire_protocol.weights import FORMATS, IN, OUT

_PACKED_INTEGERS = "pack-quantized"
_STORAGE = {
    **dict.fromkeys(("fp8", "fp8-block"), "float-quantized"),
    "w8a8": "int-quantized",
    **dict.fromkeys(("w8a16", "w4a16", "w4a16-asym"), _PACKED_INTEGERS),
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
"""What its config calls `format`."""
_CALIBRATIONS = [f".{side}_{name}" for side in ("input", "output") for name in ("scale", "zero_point", "global_scale")]


def _element_settings(format: str) -> dict[str, Any]:
    layout = FORMATS[format]
    kind = "int" if layout.element in INTEGERS else "float"
    return {"num_bits": BITS[layout.element], "type": kind, "symmetric": layout.zero_point is None}


def tensor_name(module: str, format: str, output: str) -> str:
    if output == MAIN_OUTPUT:
        return f"{module}.weight_packed" if FORMATS[format].packing else f"{module}.weight"
    return f"{module}.weight_{output}"


def stores_shape(format: str) -> bool:
    return _STORAGE[format] == _PACKED_INTEGERS


def config_for(format: str, blocks: Blocks, ignore: list[str], *, has_whole_blocks: bool) -> dict[str, Any]:
    layout, activations = FORMATS[format], None
    weights = _element_settings(format) | {"dynamic": False, "strategy": "channel"}
    if blocks[OUT] != 1:
        weights |= {"strategy": "block", "block_structure": list(blocks)}
    elif blocks[IN] is not WHOLE:
        weights |= {"strategy": "tensor_group" if layout.global_scale else "group", "group_size": blocks[IN]}
    if layout.scale_dtype:
        weights["scale_dtype"] = "torch.float8_e4m3fn" if layout.global_scale else "torch.uint8"
    if not layout.packing and has_whole_blocks:  # With a short block, transformers cannot run the forward pass.
        strategy = {"strategy": "token"} if blocks[IN] is WHOLE else {"strategy": "group", "group_size": blocks[IN]}
        activations = _element_settings(format) | {"dynamic": True} | strategy
    group = {"targets": ["Linear"], "format": _STORAGE[format], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": _STORAGE[format],
        "quantization_status": "compressed",
        "config_groups": {"config_group_0": group},
        "ignore": ignore,
    }


class _Scheme(NamedTuple):
    targets: list[str]
    format: str
    blocks: Blocks
    is_reordered: bool

    def rank_for(self, module: str) -> int:
        """As in the library, a name beats a pattern, which beats a class."""
        if module in self.targets:
            return 3
        try:
            if any(each.startswith("re:") and re.match(each.removeprefix("re:"), module) for each in self.targets):
                return 2
        except re.error as error:
            raise ArgumentError(f"the config's targets {show(self.targets)} hold a faulty pattern: {error}") from None
        return any(each.isidentifier() for each in self.targets)


def _scheme(group: Settings, storage: object) -> _Scheme:
    weights = group.within("weights")
    if storage in (None, "mixed-precision", "dense", *_STORAGE.values()):  # Otherwise it is refused below.
        storage = group.get("format", storage)
    found = {
        "num_bits": weights.get("num_bits", 8),
        "type": weights.get("type", "int"),
        "symmetric": weights.get("symmetric", True),
    }
    formats = [
        each
        for each, own in _STORAGE.items()
        if _element_settings(each) == found and storage in (own, own if FORMATS[each].packing else "naive-quantized")
    ]
    if not formats:
        described = ", ".join(f"{name} {show(value)}" for name, value in found.items())
        raise ArgumentError(f"the compressed-tensors format {show(storage)} with {described} is not read")
    strategy = weights.choice(
        "strategy",
        "tensor",
        "channel",
        "group",
        "tensor_group",
        "block",
        default="group" if weights.get("group_size") else "tensor",
    )
    if strategy == "block":
        blocks = weights.block("block_structure")
    else:
        blocks = weights.group("group_size") if "group" in strategy else (WHOLE if strategy == "tensor" else 1, WHOLE)
    if (layout := FORMATS[formats[0]]).has_fixed_blocks and blocks != layout.blocks:
        raise weights.refusal("group_size", str(layout.blocks[IN]))
    if layout.zero_point and blocks[OUT] != 1:
        raise weights.refusal("strategy", "group or channel, for a zero point")
    if not isinstance(targets := group.get("targets"), list):
        raise group.refusal("targets", "a list")
    return _Scheme([*map(str, targets)], formats[0], blocks, weights.get("actorder") in ("group", "dynamic", True))


def _weight(module: str, scheme: _Scheme, tensors: Unclaimed) -> Weight:
    layout, format = FORMATS[scheme.format], scheme.format
    x, scale = (tensors.take(tensor_name(module, format, output)) for output in (MAIN_OUTPUT, "scale"))
    zero_point = tensors.take(tensor_name(module, format, "zero_point")) if layout.zero_point else None
    needless = tensors.tensors.get(tensor_name(module, format, "zero_point"))
    if needless and not layout.packing and not needless.file().rows().data.any():  # Early exports store zeros.
        tensors.take(needless.name)
    rows, words = matrix_shape(x)
    shape = rows, words * (layout.packing.per_word(layout.element) if layout.packing else 1)
    if stores_shape(format):
        shape = tuple(tensors.small(f"{module}.weight_shape", ("int64", "int32"), (2,)).to_numpy().ravel().tolist())
    if scheme.is_reordered and f"{module}.weight_g_idx" not in tensors.tensors:
        raise ArgumentError(f"{show(module)} has no weight_g_idx, which its actorder requires")
    return Encoded(
        f"{module}.weight",
        shape,
        format,
        x,
        scale,
        zero_point,
        blocks=scheme.blocks,
        global_scale=tensors.number(f"{module}.weight_global_scale") if layout.global_scale else None,
        group_index=tensors.group_index(f"{module}.weight_g_idx", shape[IN], scheme.blocks),
    )


def read(settings: Settings, tensors: Unclaimed) -> Iterator[Weight]:
    settings.require_empty("transform_config")
    settings.within("sparsity_config").choice("format", "dense", default="dense")
    groups = [settings.within("config_groups").within(name) for name in settings.within("config_groups").names()]
    schemes = [_scheme(group, settings.get("format")) for group in groups if group.get("weights")]
    tensors.drop(*_CALIBRATIONS, ".q_scale", ".k_scale", ".v_scale")
    for module in tensors.prefixes(".weight_scale"):
        ranks = [scheme.rank_for(module) for scheme in schemes]
        if not any(ranks):
            raise ArgumentError(f"{show(module)} has a weight_scale, but is no config group's target")
        yield _weight(module, schemes[ranks.index(max(ranks))], tensors)
