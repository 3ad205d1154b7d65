"""Tells a checkpoint's format from its config, and has that format's file claim its tensors."""

import re
from typing import Any, NamedTuple

from quantwire.checkpoints.folder import Checkpoint, Stored, read_json
from quantwire.checkpoints.formats import awq, bitsandbytes, compressed_tensors, fp8, gpt_oss, gptq, modelopt
from quantwire.checkpoints.formats.base import Settings, Unclaimed
from quantwire.checkpoints.weights import Plain, Weight
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.weights import FLOAT_FORMATS

SETTINGS_KEYS = ("quantization_config", "compression_config")
_READERS = {
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "mxfp4": gpt_oss.read,
    "modelopt": modelopt.read,
    "gptq": gptq.read,
    "awq": awq.read,
    "bitsandbytes": bitsandbytes.read,
}
_SETTINGS_FILES = ("hf_quant_config.json", "quantize_config.json")
"""Of ModelOpt and AutoGPTQ. They count only where the config is silent."""
_PART_OF_A_FORMAT = re.compile(
    r"\.(qweight|qzeros|scales|g_idx|SCB|absmax|pre_quant_scale|weight_(packed|scale|zero_point|global_scale|g_idx).*)$"
    r"|_(blocks|scale_inv)$|\.quant_state\."
)


class Contents(NamedTuple):
    format: str
    weights: list[Weight]
    others: list[Stored]
    """No op touches these: integers, single numbers and empty tensors."""
    dropped: int


def _implied_method(found: dict[str, Any]) -> str | None:
    """Early exports of three libraries do not name it."""
    marks = {"quant_algo": "modelopt", "load_in_8bit": "bitsandbytes", "desc_act": "gptq"}
    return next((method for mark, method in marks.items() if mark in found), None)


def _settings(checkpoint: Checkpoint) -> Settings | None:
    places = {key: config[key] for config in reversed(checkpoint.configs) for key in SETTINGS_KEYS if config.get(key)}
    for name in () if places else _SETTINGS_FILES:
        if (checkpoint.path / name).is_file():
            document = read_json(checkpoint.path / name)
            places[name] = document.get("quantization", document)
    for place, found in places.items():
        return Settings(place, {"quant_method": _implied_method(found)} | found if isinstance(found, dict) else found)
    return None


def _looks_quantized(tensor: Stored) -> bool:
    holds_codes = tensor.name.endswith(".weight") and tensor.dtype not in (*FLOAT_FORMATS, "float64")
    return bool(holds_codes or re.match("F[468](_|$)", tensor.entry.code) or _PART_OF_A_FORMAT.search(tensor.name))


def read_contents(checkpoint: Checkpoint) -> Contents:
    format = dtype = checkpoint.dtype
    unclaimed, weights, others = Unclaimed(dict(checkpoint.tensors)), [], []
    if settings := _settings(checkpoint):
        format = settings.choice("quant_method", *_READERS)
        weights = list(_READERS[format](settings, unclaimed))
    for weight in weights:
        weight.dtype = dtype
        if weight.name in unclaimed.tensors:
            raise ArgumentError(f"{show(weight.name)} is stored twice, both encoded and as it is")
    for tensor in unclaimed.tensors.values():
        if _looks_quantized(tensor):
            says = f"is no part of what the config says of {format}" if settings else "has no quantization_config"
            raise ArgumentError(f"{show(tensor.name)} ({tensor.dtype}) belongs to a quantized weight, but {says}")
        if tensor.dtype in FLOAT_FORMATS and tensor.entry.shape and tensor.nbytes:
            weights.append(Plain(tensor))
        else:
            others.append(tensor)
    if settings and not any(weight.is_encoded for weight in weights):
        raise ArgumentError(f"the config says that the weights are {format}, but no tensor is")
    return Contents(format, weights, others, unclaimed.dropped)
