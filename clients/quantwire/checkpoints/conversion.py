"""One conversion: it is planned from the headers, and then run through a transport."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import prod
from pathlib import Path

from quantwire.checkpoints import linears, shards
from quantwire.checkpoints.folder import CONFIG, INDEX, Checkpoint
from quantwire.checkpoints.formats import read_contents
from quantwire.checkpoints.options import Options
from quantwire.checkpoints.report import Change, Layer, Report
from quantwire.checkpoints.routes import Route, choose_routes
from quantwire.checkpoints.transfers import Copy, Piece, Survey, ToFloats, ToQuantized, Transfer, global_scale_for
from quantwire.files.drafts import Drafts
from quantwire.files.folder import FolderDraft, require_new_folder
from quantwire.files.overlap import overlapped
from quantwire.transports.base import Transport
from quantwire_protocol.errors import ArgumentError, QuantwireError
from quantwire_protocol.weights import FORMATS, IN, OUT


class _Runner:
    def __init__(self, transport: Transport, on_progress: Callable[[float], None], elements: int) -> None:
        self._transport, self._on_progress, self._elements = transport, on_progress, elements

    def pieces(self, transfers: Sequence[Transfer]) -> Iterator[tuple[Transfer, Piece]]:
        """In order. Later ones are under way while the caller writes."""

        def send(work: tuple[Transfer, range]) -> tuple[Transfer, range, list[Piece]]:
            transfer, span = work
            try:
                return transfer, span, self._transport.drive(transfer.send(self._transport, span))
            except QuantwireError as error:
                raise error.within(repr(transfer.name)) from None

        for transfer, span, pieces in overlapped(send, ((each, span) for each in transfers for span in each.spans())):
            yield from ((transfer, piece) for piece in pieces)
            self._on_progress(len(span) * transfer.width / self._elements)


class Conversion:
    def __init__(self, source: Path, target: Path, options: Options, report: Path | None) -> None:
        """Refuses all that it can without an op."""
        self._started = time.monotonic()
        self._source, self._target, self._options, self._report = Checkpoint(source), target, options, report
        require_new_folder(source, target)
        self._contents = read_contents(self._source)
        self._routes = choose_routes(self._source, self._contents, options)
        self._files = self._source.other_files()
        self._quantized = [route.weight for route in self._routes.routes if route.format in FORMATS]
        self._surveyed = self._quantized if self._quantized and FORMATS[options.to].global_scale else []

    def run(self, transport: Transport, on_progress: Callable[[float], None]) -> Report:
        elements = sum(prod(weight.shape) for weight in [*self._contents.weights, *self._surveyed])
        runner = _Runner(transport, on_progress, elements + sum(each.nbytes for each in self._contents.others) or 1)
        names = [*map(Path, (CONFIG, INDEX, *self._source.metadata)), *self._files]
        drafts, place, inner = (
            Drafts(self._source.path / name for name in names),
            self._report,
            self._inner_report(names),
        )
        try:
            file = drafts.open(place) if place and not inner else None
            with FolderDraft(self._target) as draft:
                report = self._write(draft, runner)
                if inner:
                    shards.write_file(draft, inner, shards.as_json(report))
                elif file:
                    file.write(shards.as_json(report))
            drafts.publish()
        finally:
            drafts.discard()
        return report

    def _inner_report(self, names: list[Path]) -> Path | None:
        """Its name within the target, if it is to lie there."""
        if not self._report or not self._report.resolve().is_relative_to(self._target.resolve()):
            return None
        inner = self._report.resolve().relative_to(self._target.resolve())
        if any(inner.is_relative_to(name) or name.is_relative_to(inner) for name in names):
            raise ArgumentError(f"the report {self._report} would take the place of a part of the checkpoint")
        return inner

    def _transfers(self, runner: _Runner) -> list[Transfer]:
        peaks: dict[str, float] = defaultdict(float)
        for survey, piece in runner.pieces([*map(Survey, self._surveyed)]):
            group = linears.fused_with(survey.name.removesuffix(".weight"))
            peaks[group] = max(peaks[group], piece.peak)

        def transfer(route: Route) -> Transfer:
            if route.format not in FORMATS:
                return ToFloats(*route)
            global_scale = global_scale_for(peaks[linears.fused_with(route.weight.module)]) if peaks else None
            return ToQuantized(route, self._routes.blocks, global_scale, signed_scales=self._options.signed_scales)

        return [*map(transfer, self._routes.routes), *map(Copy, self._contents.others)]

    def _write(self, draft: FolderDraft, runner: _Runner) -> Report:
        by_shard: dict[str, list[Transfer]] = defaultdict(list)
        for transfer in self._transfers(runner):
            by_shard[transfer.shard].append(transfer)
        entries = {
            name: {output: entry for each in transfers for output, entry in each.outputs.items()}
            for name, transfers in sorted(by_shard.items())
        }
        changes: dict[str, Change] = defaultdict(Change)
        for name in entries:
            with shards.writing_shard(draft, name, entries[name], self._source.metadata[name]) as shard:
                for transfer, piece in runner.pieces(by_shard[name]):
                    for output, data in piece.data.items():
                        shard.append(output, data)
                    changes[transfer.name].squares += piece.squares
                    changes[transfer.name].squared_error += piece.squared_error
        shards.write_index(draft, entries)
        shards.write_file(draft, Path(CONFIG), shards.as_json(self._routes.config))
        draft.copy(self._source.path, self._files)
        return self._describe(changes, sum(each.stop - each.start for own in entries.values() for each in own.values()))

    def _describe(self, changes: dict[str, Change], target_bytes: int) -> Report:
        routes, blocks = self._routes.routes, self._routes.blocks
        converted = {weight.name: format for weight, format in routes if weight.is_encoded or format != weight.dtype}
        return Report(
            source=str(self._source.path),
            target=str(self._target),
            source_format=self._contents.format,
            format=self._options.to,
            group_size=blocks[IN] if blocks[OUT] == 1 else None,
            source_bytes=sum(each.nbytes for each in self._source.tensors.values()),
            target_bytes=target_bytes,
            seconds=time.monotonic() - self._started,
            error=Change(
                sum(each.squares for each in changes.values()), sum(each.squared_error for each in changes.values())
            ).error,
            layers=[
                Layer(name=weight.module, shape=list(weight.shape), format=format, error=changes[weight.name].error)
                for weight, format in routes
                if weight.name in converted
            ],
            copied=[name for name in changes if name not in converted],
            notes=self._routes.notes,
        )
