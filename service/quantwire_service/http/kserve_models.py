"""Each op and pipeline as a model of the Open Inference Protocol."""

from contextlib import suppress
from typing import Any, NamedTuple

from quantwire_kernels.engine.pipelines import ANY_SIZE, Pipeline
from quantwire_kernels.engine.sample_calls import example_call
from quantwire_kernels.planning.planner import make_plan
from quantwire_protocol.codecs import kserve
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.ops import OPS, Op
from quantwire_protocol.tensor import MAIN_OUTPUT, Spec


def _describe(name: str, spec: Spec) -> dict[str, Any]:
    if spec.dtype not in kserve.DATATYPES:
        with suppress(ArgumentError):  # No call can get it whole over this protocol, but others can.
            spec = spec.as_storage(MAIN_OUTPUT if name == "x" else name)
    return {"name": name, "datatype": kserve.DATATYPES.get(spec.dtype, "UINT8"), "shape": list(spec.shape)}


class Model(NamedTuple):
    name: str
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]

    def metadata(self) -> dict[str, Any]:
        def tensors(specs: dict[str, Spec]) -> list[dict[str, Any]]:
            return [_describe(name, spec) for name, spec in specs.items()]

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
    call = example_call(op)
    outputs = {each.name: Spec(each.spec.dtype, (ANY_SIZE,) * len(each.spec.shape)) for each in make_plan(call).outputs}
    inputs = {"x": Spec(call.tensors["x"].dtype, (ANY_SIZE, ANY_SIZE))}
    return Model(op.op, inputs | dict.fromkeys(op.tensor_arguments, Spec("float32", (ANY_SIZE,))), outputs)


def models(pipelines: dict[str, Pipeline]) -> dict[str, Model]:
    ops = {name: _op_model(op) for name, op in OPS.items()}
    return ops | {name: Model(name, {"x": each.input}, each.outputs()) for name, each in pipelines.items()}
