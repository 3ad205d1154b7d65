"""Runs plans on a torch device, moving their tensors there and back. A subclass says how a pass is launched."""

import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from quantwire_kernels.backends import reference, transfers
from quantwire_kernels.backends.base import (
    MAY_BLOCK_NANOSECONDS,
    Backend,
    Kernel,
    Routine,
    Task,
    finish,
    reference_bytes,
)
from quantwire_kernels.backends.pinned import PinnedPool
from quantwire_kernels.backends.transfers import ALIGNMENT, Bundle, Conveyor, Region, pieces
from quantwire_kernels.binding import Binding
from quantwire_kernels.plan import FIRST_INPUT, MAIN, PADDING, Grid, Pass, padded
from quantwire_protocol.dtypes import byte_size
from quantwire_protocol.tensor import Bytes

BULK_STREAMS = 3
_URGENT = -1

Uploaded = dict[int, Region]
"""By the id of the host's array."""


class DeviceKernel(Kernel):
    @abstractmethod
    def run(self, grid: Grid, binding: Binding, spaces: Sequence[Region], elements: slice | None = None) -> None:
        """If it has a grain, it may be given a slice of the elements to work on."""

    def grain(self, grid: Grid) -> int | None:
        return None

    def overruns(self, grid: Grid) -> set[int]:
        """The spaces in which it touches the padding after the last element."""
        return set()


class ReferenceKernel(DeviceKernel):
    def __init__(self, pass_: Pass) -> None:
        self._pass = pass_

    def working_bytes(self, grid: Grid) -> int:
        return reference_bytes(self._pass, grid)

    def nanoseconds(self, grid: Grid) -> int:
        return MAY_BLOCK_NANOSECONDS

    def run(self, grid: Grid, binding: Binding, spaces: Sequence[Region], elements: slice | None = None) -> None:
        reference.run_pass(self._pass, reference.Memory([each.memory[each.start :] for each in spaces], binding))


class TorchBackend(Backend):
    copies_inputs = True

    def __init__(self, device: str) -> None:
        self.device = device
        self._device = torch.device(device)
        runtime: Any = torch.get_device_module(self._device)  # On the CPU, streams and events do nothing.
        is_cuda = self._device.type == "cuda"
        self._pinned = PinnedPool(self._device) if is_cuda else None
        new_stream = partial(runtime.Stream, self._device) if is_cuda else runtime.Stream
        self._quick_stream = new_stream(priority=_URGENT)
        self._bulk_streams = [new_stream() for _ in range(BULK_STREAMS)]
        self._resident: Uploaded = {}
        self._watched: dict[int, weakref.ref[Bytes]] = {}

    def allocate(self, size: int) -> Bytes:
        return self._pinned.take(size) if self._pinned else super().allocate(size)

    def allocate_on_device(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def keep(self, data: Bytes) -> None:
        key, resident, watched = id(data), self._resident, self._watched
        resident |= finish(self._upload_in_pieces(Conveyor(self._bulk_streams, self._device), [data]))
        watched[key] = weakref.ref(data, lambda _: (resident.pop(key), watched.pop(key)))

    def trim(self) -> None:
        if self._pinned:
            self._pinned.trim()

    def failure(self) -> str | None:
        try:
            with Conveyor([self._quick_stream], self._device).turn():  # A fatal CUDA error is sticky.
                pass
        except Exception as error:
            return str(error)
        return None

    def execute(self, tasks: Sequence[Task]) -> Routine[None]:
        inputs = {id(data): data for task in tasks for data in task.inputs if id(data) not in self._resident}
        if not all(isinstance(data, np.ndarray) for data in inputs.values()):
            self._execute_in_place(tasks, inputs)
            return
        moved = sum(map(len, inputs.values())) + sum(_output_bytes(task.binding) for task in tasks)
        is_small = moved <= 2 * transfers.PIECE_BYTES  # Two pieces have little to overlap.
        conveyor = Conveyor([self._quick_stream] if is_small else self._bulk_streams, self._device)
        try:
            if is_small:
                with conveyor.turn() as held:
                    self._start_together(tasks, self._resident, held)
            else:
                yield from self._start_in_turns(conveyor, tasks, inputs)
            yield from conveyor.drain()
        finally:
            conveyor.abandon()

    def _upload(self, bundle: Bundle, keys: Sequence[int], held: list[object]) -> Uploaded:
        region = Region.of(self.allocate_on_device(len(bundle.host) + PADDING))
        held += (bundle, region)
        if len(bundle.host):
            region.upload(bundle.host, slice(0, len(bundle.host)))
        return {key: region.after(offset) for key, offset in zip(keys, bundle.offsets, strict=True)}

    def _start_together(self, tasks: Sequence[Task], uploaded: Uploaded, held: list[object]) -> None:
        """One upload, every launch, and one download."""
        inputs = {id(data): data for task in tasks for data in task.inputs if id(data) not in uploaded}
        bundle = transfers.where_they_lie(inputs.values()) or transfers.gathered(inputs.values(), self.allocate)
        uploaded = uploaded | self._upload(bundle, list(inputs), held)
        bindings = [task.binding for task in tasks]
        host = self.allocate(sum(map(_output_bytes, bindings)))
        scratch_bytes = max((binding.scratch_bytes for binding in bindings), default=0)
        outputs = Region.of(self.allocate_on_device(len(host) + scratch_bytes))
        held += (host, outputs)
        main, scratch = 0, outputs.after(len(host))
        for task, binding in zip(tasks, bindings, strict=True):
            further, regions = main + padded(binding.main_bytes), [uploaded[id(each)] for each in task.inputs]
            _launch(task, _spaces(binding, outputs.after(main), outputs.after(further), scratch, regions))
            task.main = host[main : main + binding.main_bytes]
            task.further = host[further : further + binding.further_bytes]
            main = further + binding.further_bytes
        if len(host):
            outputs.download(host, slice(0, len(host)))

    def _start_in_turns(self, conveyor: Conveyor, tasks: Sequence[Task], inputs: dict[int, Bytes]) -> Routine[None]:
        uses = Counter(id(data) for task in tasks for data in task.inputs)
        shared = [data for key, data in inputs.items() if uses[key] > 1]
        uploaded = self._resident | (yield from self._upload_in_pieces(conveyor, shared))
        for group, moved in _groups(tasks, uploaded):
            yield from conveyor.make_room()
            if moved > transfers.PIECE_BYTES:
                yield from self._run_in_pieces(conveyor, group[0], uploaded)
                continue
            with conveyor.turn() as held:
                held.append(uploaded)
                self._start_together(group, uploaded, held)

    def _upload_in_pieces(self, conveyor: Conveyor, tensors: list[Bytes]) -> Routine[Uploaded]:
        small = {id(data): data for data in tensors if len(data) <= transfers.GATHER_BYTES}
        large = [data for data in tensors if id(data) not in small]
        with conveyor.turn() as held:
            uploaded = self._upload(transfers.gathered(small.values(), self.allocate), list(small), held)
            uploaded |= {id(data): Region.of(self.allocate_on_device(padded(len(data)))) for data in large}
        yield from conveyor.drain()
        for data in large:
            yield from _copy_in_pieces(conveyor, uploaded[id(data)].upload, data)
        yield from conveyor.drain()
        return uploaded

    def _run_in_pieces(self, conveyor: Conveyor, task: Task, uploaded: Uploaded) -> Routine[None]:
        """Where one pass goes from an input to y, each piece goes up, through it and down in one turn."""
        plan, binding = task.program.plan, task.binding
        streamed = _streamed_pass(task, uploaded)
        source = None if streamed is None else task.inputs[plan.passes[streamed].source.space - FIRST_INPUT]
        others = [data for data in task.inputs if data is not source and id(data) not in uploaded]
        uploaded = uploaded | (yield from self._upload_in_pieces(conveyor, others))
        task.main, task.further = self.allocate(binding.main_bytes), self.allocate(binding.further_bytes)
        with conveyor.turn() as held:
            if source is not None:
                uploaded[id(source)] = Region.of(self.allocate_on_device(padded(len(source))))
            sizes = padded(binding.main_bytes), binding.further_bytes, binding.scratch_bytes
            main, further, scratch = (Region.of(self.allocate_on_device(size)) for size in sizes)
            spaces = _spaces(binding, main, further, scratch, [uploaded[id(data)] for data in task.inputs])
            held.append(spaces)
            _launch(task, spaces, stop=streamed)
        yield from conveyor.drain()
        if streamed is None or source is None:
            yield from _copy_in_pieces(conveyor, main.download, task.main)
        else:
            pass_, kernel, grid = plan.passes[streamed], task.program.kernels[streamed], binding.grids[streamed]
            length, grain = grid.rows * grid.width, kernel.grain(grid)
            piece = length * transfers.PIECE_BYTES // (len(source) + binding.main_bytes)
            for elements in pieces(length, max(piece // grain, 1) * grain):
                yield from conveyor.make_room()
                with conveyor.turn() as held:
                    held += (spaces, task)
                    uploaded[id(source)].upload(source, _in_bytes(elements, pass_.source.dtype))
                    kernel.run(grid, binding, spaces, elements)
                    main.download(task.main, _in_bytes(elements, plan.outputs[0].spec.dtype))
            yield from conveyor.drain()
            with conveyor.turn() as held:
                held.append(spaces)
                _launch(task, spaces, start=streamed + 1)
            yield from conveyor.drain()
        yield from _copy_in_pieces(conveyor, further.download, task.further)

    def _execute_in_place(self, tasks: Sequence[Task], inputs: dict[int, Any]) -> None:
        """For tensors that are on the card already. Work joins the caller's stream, and nothing waits for it."""
        on_host = {key: data for key, data in inputs.items() if isinstance(data, np.ndarray)}
        with torch.cuda.device(self._device):
            # The driver has read pageable memory by the time that it returns, so nothing needs to be held.
            bundle = transfers.gathered(on_host.values(), super().allocate)
            uploaded = self._resident | self._upload(bundle, list(on_host), [])
            for task in tasks:
                binding = task.binding
                passes = zip(task.program.kernels, binding.grids, strict=True)
                overrun = {space for kernel, grid in passes for space in kernel.overruns(grid)}
                main: Any = task.main
                if not isinstance(main, torch.Tensor) or main.data_ptr() % ALIGNMENT or MAIN in overrun:
                    main = self.allocate_on_device(padded(binding.main_bytes))[: binding.main_bytes]
                further: Any = self.allocate_on_device(binding.further_bytes)
                scratch = self.allocate_on_device(binding.scratch_bytes)
                regions = [
                    uploaded.get(id(data)) or self._as_kernels_need(data, is_overrun=space in overrun)
                    for space, data in enumerate(task.inputs, FIRST_INPUT)
                ]
                _launch(task, _spaces(binding, Region.of(main), Region.of(further), Region.of(scratch), regions))
                task.main, task.further = main, further

    def _as_kernels_need(self, data: Any, *, is_overrun: bool) -> Region:
        """A caller's own tensor may be neither aligned nor padded."""
        if not is_overrun and not data.data_ptr() % ALIGNMENT:
            return Region.of(data)
        region = Region.of(self.allocate_on_device(padded(len(data))))
        region.bytes(0, len(data)).copy_(data)
        return region


class ReferenceBackend(TorchBackend):
    name = "reference"

    def kernel(self, pass_: Pass) -> DeviceKernel:
        return ReferenceKernel(pass_)


def _output_bytes(binding: Binding) -> int:
    return padded(binding.main_bytes) + binding.further_bytes


def _spaces(binding: Binding, main: Region, further: Region, scratch: Region, inputs: list[Region]) -> list[Region]:
    own = [(scratch if is_scratch else further).after(span.start) for is_scratch, span in binding.places.values()]
    return [main, *inputs, *own]


def _in_bytes(elements: slice, dtype: str) -> slice:
    return slice(byte_size(dtype, elements.start), byte_size(dtype, elements.stop))


def _launch(task: Task, spaces: Sequence[Region], start: int = 0, stop: int | None = None) -> None:
    """These of its passes."""
    binding = task.binding
    for buffer in () if start else binding.plan.zeroed:
        spaces[buffer.space].bytes(0, buffer.bytes_at(binding.rows)).zero_()
    for kernel, grid in zip(task.program.kernels[start:stop], binding.grids[start:stop], strict=True):
        kernel.run(grid, binding, spaces)


def _copy_in_pieces(conveyor: Conveyor, copy: Callable[[Bytes, slice], None], host: Bytes) -> Routine[None]:
    for place in pieces(len(host), transfers.PIECE_BYTES):
        yield from conveyor.make_room()
        with conveyor.turn() as held:
            held += (copy, host)
            copy(host, place)


def _groups(tasks: Sequence[Task], uploaded: Uploaded) -> Iterator[tuple[list[Task], int]]:
    """Runs of tasks that fit one turn, and the bytes that they move. A task that is too large is alone."""
    group: list[Task] = []
    moved = 0
    for task in tasks:
        own = _output_bytes(task.binding) + sum(len(data) for data in task.inputs if id(data) not in uploaded)
        if group and moved + own > transfers.PIECE_BYTES:
            yield group, moved
            group, moved = [], 0
        group.append(task)
        moved += own
    yield group, moved


def _streamed_pass(task: Task, uploaded: Uploaded) -> int | None:
    """The pass that writes y, if it can run in pieces and is the first to read its input."""
    read: set[int] = set()
    for index, pass_ in enumerate(task.program.plan.passes):
        space, grain = pass_.source.space, task.program.kernels[index].grain(task.binding.grids[index])
        is_unread_input = space not in task.binding.places and space not in read
        if pass_.sink and pass_.sink.space == MAIN and grain and is_unread_input:
            return None if id(task.inputs[space - FIRST_INPUT]) in uploaded else index
        read.add(space)
    return None
