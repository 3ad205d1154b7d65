"""What is said of an op's arguments, alike in the SDK's help and in the API description."""

import json

from quantwire_protocol.ops.base import Op


def argument_names(op: type[Op]) -> list[str]:
    """After x: the positional ones first, and those that name a dtype for x or y last."""
    others = [name for name in op.model_fields if name not in op.positional]
    return [*op.positional, *sorted(others, key=lambda name: name.endswith("_dtype"))]


def argument_help(op: type[Op]) -> dict[str, str]:
    texts = {"x": op.takes}
    for name in argument_names(op):
        field = op.model_fields[name]
        has_default = not field.is_required() and field.default is not None
        texts[name] = f"{field.description}" + (f" By default {json.dumps(field.default)}." if has_default else "")
    return texts
