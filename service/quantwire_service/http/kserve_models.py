"""What the server offers, as `GET /v1/ops` and the Open Inference Protocol describe it."""

from typing import Any, NamedTuple

from quantwire_kernels.backends.base import Backend
from quantwire_kernels.engine.pipelines import ANY_SIZE, Pipeline
from quantwire_kernels.engine.sample_calls import example_call
from quantwire_kernels.planning.planner import make_plan
from quantwire_protocol.codecs import kserve
from quantwire_protocol.codecs.document import MAX_BATCH_ITEMS
from quantwire_protocol.codecs.json_values import MAX_JSON_BYTES
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.ops import MAX_STEPS, OPS, Op
from quantwire_protocol.tensor import Spec
from quantwire_service.settings import Settings


def _describe_op(op: type[Op]) -> dict[str, Any]:
    arguments = [
        {"name": name, "tensor": name in op.tensor_arguments}
        | ({"required": True} if field.is_required() else {"required": False, "default": field.default})
        for name, field in sorted(op.model_fields.items(), key=lambda item: item[0].endswith("_dtype"))
    ]
    return {"name": op.op, "summary": op.__doc__, "arguments": arguments, "outputs": ["y", *op.further_outputs]}


def _describe_pipeline(name: str, pipeline: Pipeline) -> dict[str, Any]:
    return {
        "name": name,
        "steps": [step["op"] for step in pipeline.arguments["steps"]],
        "input": pipeline.input._asdict(),
        "outputs": {output: spec._asdict() for output, spec in pipeline.outputs().items()},
        "row_grain": pipeline.row_grain(),
    }


def offered(pipelines: dict[str, Pipeline], settings: Settings) -> dict[str, Any]:
    return {
        "ops": [_describe_op(op) for op in OPS.values()],
        "pipelines": [_describe_pipeline(*each) for each in pipelines.items()],
        "limits": {
            "max_body_bytes": settings.max_body_bytes,
            "max_inflight_bytes": settings.max_inflight_bytes,
            "max_json_bytes": MAX_JSON_BYTES,
            "max_batch_items": MAX_BATCH_ITEMS,
            "max_steps": MAX_STEPS,
        },
    }


def _on_the_wire(name: str, spec: Spec) -> tuple[str, list[int]]:
    dtype, shape = spec.dtype, list(spec.shape)
    if BITS[dtype] == 4 and name == "zero_point":
        dtype = dtype.replace("4", "8")
    elif BITS[dtype] == 4 and shape and shape[-1] != ANY_SIZE:
        shape[-1] //= 2
    return kserve.DATATYPES.get(dtype, "UINT8"), shape


class Model(NamedTuple):
    name: str
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]

    def metadata(self) -> dict[str, Any]:
        def tensors(specs: dict[str, Spec]) -> list[dict[str, Any]]:
            wired = {name: _on_the_wire(name, spec) for name, spec in specs.items()}
            return [{"name": name, "datatype": datatype, "shape": shape} for name, (datatype, shape) in wired.items()]

        head = {"name": self.name, "versions": [kserve.VERSION], "platform": "quantwire"}
        return head | {"inputs": tensors(self.inputs), "outputs": tensors(self.outputs)}

    def config(self) -> dict[str, Any]:
        metadata = self.metadata()
        inputs, outputs = (
            [
                {"name": each["name"], "data_type": f"TYPE_{each['datatype']}", "dims": each["shape"]}
                for each in metadata[side]
            ]
            for side in ("inputs", "outputs")
        )
        for each in inputs:
            each["optional"] = each["name"] != "x"
        head = {"name": self.name, "platform": "quantwire", "backend": "quantwire", "max_batch_size": 0}
        return head | {"input": inputs, "output": outputs}


def _op_model(op: type[Op]) -> Model:
    """An op takes many dtypes and ranks, and the protocol can state one: that of the op's example."""
    _, arguments, tensors, _ = example_call(op)
    plan = make_plan(op.op, arguments, {path: each.spec for path, each in tensors.items()}, Backend.operand_dtypes)
    outputs = {name: Spec(spec.dtype, (ANY_SIZE,) * len(spec.shape)) for name, spec, _ in plan.outputs}
    inputs = {"x": Spec(tensors["x"].dtype, (ANY_SIZE, ANY_SIZE))}
    return Model(op.op, inputs | dict.fromkeys(op.tensor_arguments, Spec("float32", (ANY_SIZE,))), outputs)


def models(pipelines: dict[str, Pipeline]) -> dict[str, Model]:
    ops = {name: _op_model(op) for name, op in OPS.items()}
    return ops | {name: Model(name, {"x": each.input}, each.outputs()) for name, each in pipelines.items()}
