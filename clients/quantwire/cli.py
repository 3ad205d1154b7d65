"""The `quantwire` command."""

import gc
import json
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress
from rich.table import Table

from quantwire.checkpoints.conversion import Conversion
from quantwire.checkpoints.folder import is_checkpoint
from quantwire.checkpoints.options import TARGETS, Options
from quantwire.checkpoints.report import summary
from quantwire.client import DEFAULT_URL, Client
from quantwire.files.drafts import ENDING_SIGNALS
from quantwire.files.settings import Settings
from quantwire_protocol import VERSION
from quantwire_protocol.errors import ArgumentError, AuthError, QuantwireError, TransportError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Url = Annotated[
    str | None,
    typer.Option(
        envvar="QUANTWIRE_URL", help=f"The server, or unix://PATH. By default {DEFAULT_URL}, or else this process."
    ),
]
ApiKey = Annotated[str | None, typer.Option(envvar="QUANTWIRE_API_KEY", help="Its key, if it has one.")]
Pipelines = Annotated[Path | None, typer.Option(help="Compute in this process, with this YAML file's pipelines.")]

_PROBE_SECONDS = 2
_signals: list[int] = []


def _end(number: int, _frame: object = None) -> None:
    _signals.append(number)
    sys.exit(128 + number)


def _is_answered(api_key: str | None) -> bool:
    """Whether a Quantwire server is at the default address."""
    try:
        with Client(DEFAULT_URL, api_key=api_key, timeout=_PROBE_SECONDS, retries=0) as client:
            client.ops()
    except QuantwireError as error:
        return error.request_id is not None
    return True


def _client(url: str | None, api_key: str | None, pipelines: Path | None) -> Client:
    api_key = api_key and api_key.split(",")[0]  # The server reads several from the same variable.
    if url and pipelines:
        raise ArgumentError("--pipelines is for computing in this process; leave out --url and QUANTWIRE_URL")
    if url or (not pipelines and _is_answered(api_key)):
        return Client(url or DEFAULT_URL, api_key=api_key)
    # A file is in the host's memory, and no card repays the trip.
    client = Client.local("cpu", pipelines)
    reason = "" if pipelines else f"no server answers at {DEFAULT_URL}, so "
    print(f"quantwire: {reason}computing in this process", file=sys.stderr)
    return client


@contextmanager
def _progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=1)

        def advance(fraction: float) -> None:
            if _signals:  # Its exception was dropped, as pyarrow drops any while it imports pandas.
                _end(_signals[0])
            progress.advance(task, fraction)

        yield advance


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"quantwire {VERSION}")
        raise typer.Exit


@app.callback()
def quantwire(version: Annotated[bool, typer.Option("--version", callback=_print_version)] = False) -> None:
    """Runs quantization ops over files and checkpoints, on a Quantwire server or in this process."""


@app.command()
def apply(
    op: Annotated[str, typer.Argument(metavar="OP", help="An op or a pipeline.")],
    source: Annotated[
        Path,
        typer.Argument(metavar="IN", help="A Parquet, Arrow, .npy or safetensors file, or a folder of Parquet parts."),
    ],
    target: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="OUT", help="What to write, of IN's kind. For stats, a safetensors file."
        ),
    ],
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", help="A tensor column; for safetensors, a name or a glob. It may be repeated."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="JSON, a column or sibling tensor, or @FILE[:TENSOR]."),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    pipelines: Pipelines = None,
) -> None:
    """Runs an op or a pipeline over a file or a folder. OUT appears only on success, and a file may be IN."""
    from quantwire.files import apply as files  # pyarrow is slow to import.

    started = time.monotonic()
    files.require_known(source)  # Mistakes show before an engine is started.
    if is_checkpoint(source):
        raise ArgumentError(f"{source} is a checkpoint; for that, use quantwire convert")
    if source.suffix == ".safetensors" and is_checkpoint(source.parent):
        print(
            "quantwire: IN is part of a checkpoint, and apply leaves its config and its other shards as they are; "
            "for a model that loads, use quantwire convert on the folder",
            file=sys.stderr,
        )
    given = Settings(settings or [])
    with _client(url, api_key, pipelines) as client, _progress_bar(op) as advance:
        run = files.apply(client.transport, op, source, target, columns or [], given, advance)
    for note in run.notes:
        print(note)
    seconds, size = time.monotonic() - started, run.source_bytes
    print(f"{target}: {run.rows:,} rows, {decimal(size)} in {seconds:.1f} s, {decimal(int(size / seconds))}/s")


@app.command()
def convert(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A Hugging Face checkpoint folder.")],
    target: Annotated[Path, typer.Option("--output", "-o", metavar="TARGET", help="A new folder.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help=f"One of {', '.join(TARGETS)}.")],
    group_size: Annotated[
        int | None, typer.Option(help="Weights that share a scale. By default the largest usual size that fits.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Modules to leave unquantized. It may be repeated.")
    ] = None,
    signed_scales: Annotated[
        bool, typer.Option("--signed-scales", help="For w4a16: less error, but one path of vLLM misreads them.")
    ] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Where to write each layer's error.")] = None,
    url: Annotated[
        str | None, typer.Option(envvar="QUANTWIRE_URL", help="A server, or unix://PATH. By default this process.")
    ] = None,
    api_key: ApiKey = None,
) -> None:
    """Quantizes or dequantizes a whole checkpoint. TARGET appears only on success."""
    conversion = Conversion(source, target, Options(to.lower(), group_size, skip or [], signed_scales), report)
    with _client(url, api_key, None) if url else Client.local("cpu") as client, _progress_bar(to) as advance:
        done = conversion.run(client.transport, advance)
    print(*summary(done), sep="\n")


@app.command()
def ops(url: Url = None, api_key: ApiKey = None, pipelines: Pipelines = None) -> None:
    """Lists the ops and pipelines, with their arguments."""
    with _client(url, api_key, pipelines) as client:
        offered = client.ops()
    table = Table("name", "arguments", "outputs", box=None)
    table.columns[0].no_wrap = True
    for op in offered["ops"]:
        arguments = [
            each["name"] + ("" if each["required"] else f"={json.dumps(each['default'])}") for each in op["arguments"]
        ]
        table.add_row(op["name"], ", ".join(["x", *arguments]), ", ".join(op["outputs"]))
    for pipeline in offered["pipelines"]:
        takes = f"x: {pipeline['input']['dtype']} {pipeline['input']['shape']} ({' > '.join(pipeline['steps'])})"
        table.add_row(pipeline["name"], takes, ", ".join(pipeline["outputs"]))
    Console(markup=False).print(table)


def _advice(error: Exception) -> str:
    if (
        isinstance(error, TransportError)
        and re.search("refused|No such file", str(error))
        and "proxy" not in str(error)
    ):
        return "; start one with quantwire-server, or point --url at it"
    return "; give it with --api-key or QUANTWIRE_API_KEY" if isinstance(error, AuthError) else ""


def main() -> None:
    for number in ENDING_SIGNALS:  # So that drafts are removed. What nohup ignores stays ignored.
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, _end)
    try:
        app()
    except (QuantwireError, OSError) as error:
        sys.exit(f"quantwire: {' '.join(str(error).split())}{_advice(error)}")
    finally:
        gc.freeze()  # The collections at exit would go over all of Numba's objects, for a fifth of a short run.


if __name__ == "__main__":
    main()
