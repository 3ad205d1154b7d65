"""Turns a call's arguments, dtypes and shapes into a plan."""

from quantwire_kernels.plan import BYTE_DTYPES, Plan
from quantwire_kernels.planning.builder import Input, PlanBuilder
from quantwire_kernels.planning.lowerings import lower_step
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol.call import Call, parse_op
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.merging import summing
from quantwire_protocol.ops import Op, Stats, steps_of
from quantwire_protocol.ops.rows import row_rule
from quantwire_protocol.tensor import MAIN_OUTPUT


def make_plan(call: Call, operand_dtypes: frozenset[str] = BYTE_DTYPES) -> Plan:
    """For a call without items. Operands that are not of `operand_dtypes` are widened by a pass of their own."""
    inputs = {
        path: Input(path, position, tensor.dtype, tensor.shape, is_column=path in (call.columns or ()))
        for position, (path, tensor) in enumerate(call.tensors.items())
    }
    if "x" not in inputs:
        raise ArgumentError("x is missing or is not a tensor; every op requires it")
    op = parse_op(call.op, call.arguments, inputs)
    if call.columns is not None:
        _require_rows_to_stand_alone(op, inputs, call.columns)
    builder = PlanBuilder(operand_dtypes, len(inputs))
    builder.is_part_of_table = call.columns is not None
    x = Traced(builder, inputs["x"].buffer, inputs["x"].shape)
    x.is_column = inputs["x"].is_column
    lower_step(op, x)
    if MAIN_OUTPUT in steps_of(op)[-1].outputs and not builder.main:
        x.store(builder.output(MAIN_OUTPUT, x.dtype, x.shape))
    return builder.finish()


def _require_rows_to_stand_alone(op: Op, inputs: dict[str, Input], columns: frozenset[str]) -> None:
    rows = inputs["x"].shape[:1]
    for path in sorted(columns):
        if path not in inputs or not rows or inputs[path].shape[:1] != rows:
            raise ArgumentError(f"{show(path)} is given for each row; expected a tensor with as many rows as x")
    rule = row_rule(op, len(inputs["x"].shape))
    if rule.grain != 1 or rule.followers.keys() - columns or not (rule.is_by_rows or summing(rule.outputs)):
        if isinstance(steps_of(op)[-1], Stats) and len(inputs["x"].shape) == 1:
            raise ArgumentError("each row is one number; for the statistics of the column, give per_tensor=true")
        raise ArgumentError(
            "these arguments would mix the table's rows, so the result would depend on how it is cut into "
            "batches; work within a row, name a column for per-row values, or send x as a plain tensor"
        )
