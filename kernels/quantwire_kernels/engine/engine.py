"""From a call to its outputs. A kind of call is planned once and then looked up."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from operator import attrgetter

import numpy as np

from quantwire_kernels.backends.base import Backend, Routine, finish
from quantwire_kernels.engine.catalog import unknown_op
from quantwire_kernels.engine.job import Job, Prepared
from quantwire_kernels.engine.joining import JoinedBatch
from quantwire_kernels.engine.pipelines import Pipeline
from quantwire_kernels.engine.programs import Kind, Programs, rule_of
from quantwire_protocol.call import Call, Signature, number_paths, parse_op, signature_of, with_numbers, without_numbers
from quantwire_protocol.codecs.base import unmetered
from quantwire_protocol.errors import ArgumentError, QuantwireError
from quantwire_protocol.ops import OPS
from quantwire_protocol.tensor import Tensor, Tensors

MAX_PREPARED = 1024
_DATA = attrgetter("data")


def _require_known(op: str, pipelines: dict[str, Pipeline]) -> None:
    if op not in OPS and op not in pipelines:
        raise unknown_op(op, pipelines)


def _prepare(
    programs: Programs,
    pipelines: dict[str, Pipeline],
    op: str,
    arguments: str,
    signature: Signature,
    columns: frozenset[str] | None,
) -> Prepared | list[str]:
    """Where tensors stand for numbers, the plan depends on their values, and this returns their paths."""
    _require_known(op, pipelines)
    kind, resident = Kind(op, arguments, signature, columns), []
    if op in pipelines:
        pipeline = pipelines[op]
        kind, resident = pipeline.expand(kind), [tensor.data for tensor in pipeline.tensors.values()]
    elif 1 in [prod(shape) for _, _, shape in signature] and (paths := number_paths(call := kind.stand_in())):
        # Nothing is cached that has not been validated, which also bounds its size.
        ones = {path: Tensor.from_numpy(np.ones(())) for path in paths}
        plain = with_numbers(call._replace(tensors=call.tensors | ones), paths)
        parse_op(op, plain.arguments, plain.tensors)
        return paths
    return Prepared(*programs.bind(kind), resident)


class Engine:
    """Safe across threads."""

    def __init__(
        self, backend: Backend, pipelines: dict[str, Pipeline] | None = None, programs: Programs | None = None
    ) -> None:
        self.backend = backend
        self.pipelines = pipelines or {}
        self._programs = programs or Programs(backend)
        # Not a method: in a cycle, an engine that is replaced would hold its tensors until a full collection.
        self._look_up = lru_cache(MAX_PREPARED)(partial(_prepare, self._programs, self.pipelines))
        self._row_grains = {name: pipeline.row_grain() for name, pipeline in self.pipelines.items()}
        for pipeline in self.pipelines.values():
            for tensor in pipeline.tensors.values():
                backend.keep(tensor.data)

    def with_pipelines(self, pipelines: dict[str, Pipeline]) -> "Engine":
        """Another engine on the same back end, with all that this one has planned."""
        return Engine(self.backend, pipelines, self._programs)

    def run(self, call: Call, into: Tensor | None = None) -> Sequence[Tensors]:
        """Every stage, on this thread. Returns the outputs of each item."""
        if call.is_batch and (joined := unmetered(self.join(call))):
            with suppress(ArgumentError):  # Apart, the items show which of them is at fault.
                return joined.results(self._run(joined.call))
        return self._run(call, into)

    def join(self, call: Call) -> Generator[int, None, JoinedBatch | None]:
        """A batch with fewer items that gives the same results, if there is one. Yields sizes as a codec does."""
        if call.op in OPS and (paths := number_paths(call)):
            call = with_numbers(call, paths)
        joined = JoinedBatch()
        yield from joined.join(call, self._may_join, self.backend.allocate)
        return joined if joined.stacks else None

    def _may_join(self, call: Call, items: list[Signature], as_one: Signature) -> bool:
        try:
            if call.op in OPS:
                rule = rule_of(call.op, without_numbers(call.op, call.arguments)[0], as_one)
                own = {path for path, _, _ in as_one} - call.tensors.keys() - {"x"}
                stands_alone = rule.grain == 1 and rule.is_by_rows and rule.followers.keys() == own
            else:
                stands_alone = self._row_grains.get(call.op) == 1
            # If these items are valid, so are its like. The whole may still take its arguments another way.
            return stands_alone and all(
                isinstance(self._look_up(call.op, call.arguments, signature, None), Prepared)
                for signature in (*items, as_one)
            )
        except ArgumentError:
            return False

    def _run(self, call: Call, into: Tensor | None = None) -> list[Tensors]:
        job = self.plan(call)
        if job.verifying_bytes:
            finish(job.verify())
        if job.must_compile:
            finish(job.compile())
        return finish(job.execute(into))

    def plan(self, call: Call) -> Job:
        job = Job(call, self.backend)
        if call.items is None:
            self._add(job, call, call.tensors)
        else:
            finish(self._add_items(job, call))
        return job

    def plan_in_turns(self, call: Call) -> Routine[Job]:
        """For a batch, each of whose items may be of a new kind."""
        return self._add_items(Job(call, self.backend), call)

    def _add_items(self, job: Job, call: Call) -> Routine[Job]:
        _require_known(call.op, self.pipelines)
        for tensors in call.each():
            self._add(job, call, tensors)
            yield None
        return job

    def _add(self, job: Job, call: Call, tensors: Tensors) -> None:
        try:
            found = self._look_up(call.op, call.arguments, signature_of(tensors), call.columns)
        except QuantwireError as error:
            raise call.blame(error, len(job.tasks)) from None
        if isinstance(found, Prepared):
            job.add(found, [*map(_DATA, tensors.values()), *found.resident])
        else:
            plain = with_numbers(call._replace(tensors=tensors), found)
            self._add(job, plain, plain.tensors)
