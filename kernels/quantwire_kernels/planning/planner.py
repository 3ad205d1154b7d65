"""Turns a call's arguments, dtypes and shapes into a plan. It never looks at data."""

from collections.abc import Mapping

from quantwire_kernels.plan import Plan
from quantwire_kernels.planning.builder import Draft, Flow, Input
from quantwire_kernels.planning.lowerings import quantize  # noqa: F401 (registers its lowerings)
from quantwire_kernels.planning.lowerings.base import lower
from quantwire_protocol.call import parse_op
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.ops import Chain, Op
from quantwire_protocol.ops.rows import row_rule
from quantwire_protocol.tensor import Spec


def make_plan(
    name: str,
    arguments: str,
    specs: Mapping[str, Spec],
    operand_dtypes: frozenset[str],
    columns: frozenset[str] | None = None,
) -> Plan:
    """Operands that are not of the back end's `operand_dtypes` are widened by a pass of their own."""
    inputs = {
        path: Input(path, position, *spec, is_column=path in (columns or ()))
        for position, (path, spec) in enumerate(specs.items())
    }
    if "x" not in inputs:
        raise ArgumentError("x is missing or is not a tensor; every op requires it")
    op = parse_op(name, arguments, inputs)
    if columns is not None:
        _require_rows_to_stand_alone(op, len(inputs["x"].shape), columns)
    draft = Draft(operand_dtypes)
    x = Flow(draft, inputs["x"].buffer, inputs["x"].shape)
    steps = _with_chain_dtypes(op) if isinstance(op, Chain) else [op]
    for index, step in enumerate(steps):
        draft.place = f"step {index} ({step.op}): " if isinstance(op, Chain) else ""
        try:
            x.relabel(step.x_dtype)
            if x.dtype == "float8_e8m0fnu":
                raise ArgumentError("x is float8_e8m0fnu, which is for scales only")
            lower(step, x)
            if draft.outputs and index < len(steps) - 1:
                raise ArgumentError(f"it also returns {', '.join(draft.outputs)}, which only the last step may")
        except ArgumentError as error:
            raise ArgumentError(f"{draft.place}{error}") from None
    x.store(draft.output("y", x.dtype, x.shape))
    return draft.finish(tuple(specs))


def _with_chain_dtypes(chain: Chain) -> list[Op]:
    """A chain's x_dtype belongs to its first step, and its out_dtype to its last."""
    steps = list(chain.steps)
    for argument, index in (("x_dtype", 0), ("out_dtype", -1)):
        if dtype := getattr(chain, argument):
            if getattr(steps[index], argument, "not taken") not in (None, dtype):
                raise ArgumentError(f"the chain's {argument} conflicts with its step {steps[index].op}")
            steps[index] = steps[index].model_copy(update={argument: dtype})
    return steps


def _require_rows_to_stand_alone(op: Op, rank: int, columns: frozenset[str]) -> None:
    grain, followers = row_rule(op, rank)
    if grain != 1 or followers.keys() - columns:
        raise ArgumentError(
            "these arguments would mix the table's rows, so the result would depend on how it is cut into "
            "batches; work within a row, name a column for per-row values, or send x as a plain tensor"
        )
