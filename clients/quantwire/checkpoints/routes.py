"""Decides, from names and shapes alone, what becomes of each tensor. Whatever is refused is refused here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from quantwire.checkpoints import linears, loading
from quantwire.checkpoints.folder import DTYPE_KEYS, WEIGHTS_KEY, Checkpoint, parts_of
from quantwire.checkpoints.formats import SETTINGS_KEYS, Contents, compressed_tensors
from quantwire.checkpoints.options import GROUPED, Options
from quantwire.checkpoints.weights import Weight
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import WHOLE, Blocks
from quantwire_protocol.weights import FLOAT_FORMATS, FORMATS, IN

_OF_THE_SOURCE = (*SETTINGS_KEYS, WEIGHTS_KEY)
_USUAL_GROUPS = (128, 64, 32, 16)


class Route(NamedTuple):
    weight: Weight
    format: str
    """A written format or a float dtype."""


@dataclass
class Routes:
    routes: list[Route]
    config: dict[str, Any]
    blocks: Blocks = (1, WHOLE)
    notes: list[str] = field(default_factory=list)


def _new_config(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """With this dtype and without the source's format, in the parts' configs too."""
    new = {key: dtype if key in DTYPE_KEYS else value for key, value in config.items() if key not in _OF_THE_SOURCE}
    return new | {key: _new_config(part, dtype) for key, part in parts_of(new).items()}


def _to_floats(checkpoint: Checkpoint, weights: list[Weight], dtype: str) -> Routes:
    is_narrow = checkpoint.dtype != "float32"

    def is_wide_on_purpose(weight: Weight) -> bool:
        """As a router's correction is in a 16-bit model."""
        is_plain = weight.name.endswith((".weight", ".bias")) or len(weight.shape) > 2
        return is_narrow and weight.dtype == "float32" and not is_plain

    routes = [Route(each, each.dtype if is_wide_on_purpose(each) else dtype) for each in weights]
    kept = [weight.name for weight, format in routes if format != dtype]
    notes = [f"{len(kept)} tensors such as {show(kept[0])} stay float32, as the source has them"] if kept else []
    return Routes(routes, _new_config(checkpoint.config, dtype) | {"dtype": dtype}, notes=notes)


def _is_matched(module: str, glob: str) -> bool:
    """It or one of its parents."""
    return any(fnmatchcase(module, each) for each in (glob, f"{glob}.*")) or fnmatchcase(f"{module}.weight", glob)


def _blocks(options: Options, chosen: list[Weight], notes: list[str]) -> Blocks:
    """One choice serves the whole model, as loaders expect."""
    blocks = FORMATS[options.to].blocks
    if options.to not in GROUPED or not (options.group_size or blocks[IN]):
        return blocks
    for size in [options.group_size] if options.group_size else _USUAL_GROUPS:
        if not (misfits := [each for each in chosen if each.shape[IN] % size]):
            return 1, size
        fault = f"a group of {size} does not divide the width {misfits[0].shape[IN]} of {show(misfits[0].module)}"
        notes[:] = [f"{fault}, so the group size is {size // 2}"]
    raise ArgumentError(f"{fault}; choose another --group-size or format, or --skip that module")


def _require_widths(format: str, chosen: list[Weight]) -> None:
    multiple = FORMATS[format].width_multiple
    if misfit := next((each for each in chosen if each.shape[IN] % multiple), None):
        raise ArgumentError(
            f"{format} takes widths that are multiples of {multiple}, and that of {show(misfit.module)} is "
            f"{misfit.shape[IN]}; choose another format, or --skip that module"
        )


class _Sorted(NamedTuple):
    """The weights, by what may be done with them."""

    chosen: list[Weight]
    skipped: list[Weight]
    unknown: list[Weight]
    """Other matrices within numbered layers."""


def _sort(weights: list[Weight], model_type: str | None, skip: Sequence[str]) -> _Sorted:
    names, found = linears.linear_names(model_type), _Sorted([], [], [])
    for weight in weights:
        if len(weight.shape) == 2 and weight.name != weight.module and names.fullmatch(weight.module):
            (found.skipped if any(_is_matched(weight.module, glob) for glob in skip) else found.chosen).append(weight)
        elif len(weight.shape) > 1 and linears.is_within_a_layer(weight.name):
            found.unknown.append(weight)
    if not found.chosen and not found.skipped:
        raise ArgumentError(
            f"no weight of this model, of type {show(model_type)}, is known to be a Linear layer's, so none is "
            "quantized; GPT-2's Conv1D layers, for one, would load wrongly"
        )
    for glob in skip:
        if not any(_is_matched(module, glob) for module in ("lm_head", *(each.module for each in weights))):
            example = show([*found.chosen, *found.skipped][0].module)
            raise ArgumentError(f"--skip {show(glob)} matches no module; expected a glob on names such as {example}")
    if not found.chosen:
        raise ArgumentError("--skip leaves no module to quantize")
    return found


def _to_quantized(checkpoint: Checkpoint, weights: list[Weight], options: Options) -> Routes:
    model_type, notes = checkpoint.model_type, list[str]()
    chosen, skipped, unknown = _sort(weights, model_type, options.skip)
    quantized = dict.fromkeys(each.module for each in chosen)
    unknown_names, skipped_names = [each.module for each in unknown], [each.module for each in skipped]
    loading.require_loadable(options.to, model_type, quantized, unknown_names, skipped_names)
    blocks = _blocks(options, chosen, notes)
    _require_widths(options.to, chosen)
    if not (has_whole_blocks := not any(each.shape[IN] % (blocks[IN] or 1) for each in chosen)):
        notes.append(f"some widths are no multiple of {blocks[IN]}, so activations are left unquantized")
    if (dtype := loading.model_dtype(options.to, checkpoint.dtype)) != checkpoint.dtype:
        notes.append(f"the config's dtype is now {dtype}, which is what transformers decodes {options.to} to")
    others = [each.module for each in weights if each.name != each.module and each.module not in quantized]
    ignore = linears.ignore_list(quantized, others, [*skipped_names, *unknown_names])
    settings = compressed_tensors.config_for(options.to, blocks, ignore, has_whole_blocks=has_whole_blocks)
    settings |= loading.loader_settings(model_type)
    names = {each.name for each in chosen}
    routes = [Route(each, options.to if each.name in names else each.dtype) for each in weights]
    if decoded := [each.name for each in weights if each.is_encoded and each.name not in names]:
        notes.append(f"{len(decoded)} quantized tensors such as {show(decoded[0])} are written as {checkpoint.dtype}")
    config = _new_config(checkpoint.config, dtype) | {"dtype": dtype, "quantization_config": settings}
    return Routes(routes, config, blocks, notes)


def choose_routes(checkpoint: Checkpoint, contents: Contents, options: Options) -> Routes:
    if options.to in FLOAT_FORMATS:
        routes = _to_floats(checkpoint, contents.weights, options.to)
    else:
        routes = _to_quantized(checkpoint, contents.weights, options)
    if contents.dropped:
        routes.notes.append(f"{contents.dropped} scales for the source's activations are left out")
    if stale := checkpoint.stale_names():
        routes.notes.append(f"left out, as other weights or the source's settings: {stale!r}")
    return routes
