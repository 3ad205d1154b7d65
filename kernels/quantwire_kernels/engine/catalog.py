"""What an engine offers, as `GET /v1/ops` and the SDK's `ops()` give it."""

from collections.abc import Iterable, Mapping
from typing import Any

from quantwire_kernels.engine.pipelines import Pipeline
from quantwire_protocol.codecs.document import MAX_BATCH_ITEMS
from quantwire_protocol.errors import NotFoundError, show
from quantwire_protocol.ops import MAX_STEPS, OPS, Op
from quantwire_protocol.tensor import Spec


def unknown_op(name: str, pipelines: Iterable[str]) -> NotFoundError:
    return NotFoundError(f"unknown op {show(name)}; expected one of {', '.join([*OPS, *pipelines])}")


def _describe_op(op: type[Op]) -> dict[str, Any]:
    arguments = [
        {"name": name, "tensor": name in op.tensor_arguments}
        | ({"required": True} if field.is_required() else {"required": False, "default": field.default})
        for name, field in sorted(op.model_fields.items(), key=lambda item: item[0].endswith("_dtype"))
    ]
    return {"name": op.op, "summary": op.__doc__, "arguments": arguments, "outputs": list(op.outputs)}


def _describe_spec(spec: Spec) -> dict[str, Any]:
    return {"dtype": spec.dtype, "shape": list(spec.shape)}


def _describe_pipeline(name: str, pipeline: Pipeline) -> dict[str, Any]:
    return {
        "name": name,
        "steps": [step["op"] for step in pipeline.arguments["steps"]],
        "input": _describe_spec(pipeline.input),
        "outputs": {output: _describe_spec(spec) for output, spec in pipeline.outputs().items()},
        "row_grain": pipeline.row_grain() or 0,
        "merged_row_grain": pipeline.row_grain(is_merged=True) or 0,
    }


def offered(pipelines: Mapping[str, Pipeline], **more_limits: int) -> dict[str, Any]:
    return {
        "ops": [_describe_op(op) for op in OPS.values()],
        "pipelines": [_describe_pipeline(name, pipeline) for name, pipeline in pipelines.items()],
        "limits": {**more_limits, "max_batch_items": MAX_BATCH_ITEMS, "max_steps": MAX_STEPS},
    }
