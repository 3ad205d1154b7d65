"""A chain is its steps, one after another."""

from quantwire_kernels.planning.lowerings.base import lower, lower_step
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol import ops
from quantwire_protocol.errors import ArgumentError


@lower.register
def _chain(op: ops.Chain, x: Traced) -> None:
    steps = _with_chain_dtypes(op)
    for index, step in enumerate(steps):
        x.builder.place, x.builder.prefix = f"step {index} ({step.op}): ", f"steps.{index}."
        x.builder.is_last_step = index == len(steps) - 1
        try:
            lower_step(step, x)
            if x.builder.outputs and not x.builder.is_last_step:
                further = ", ".join(output.name for output in x.builder.outputs)
                raise ArgumentError(f"it also returns {further}, which only the last step may")
        except ArgumentError as error:
            raise ArgumentError(f"{x.builder.place}{error}") from None


def _with_chain_dtypes(chain: ops.Chain) -> list[ops.Op]:
    """A chain's x_dtype belongs to its first step, and its out_dtype to its last."""
    steps = list(chain.steps)
    for argument, index in (("x_dtype", 0), ("out_dtype", -1)):
        if dtype := getattr(chain, argument):
            if getattr(steps[index], argument, "not taken") not in (None, dtype):
                raise ArgumentError(f"the chain's {argument} conflicts with its step {steps[index].op}")
            steps[index] = steps[index].model_copy(update={argument: dtype})
    return steps
