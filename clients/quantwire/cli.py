"""The `quantwire` command."""

import json
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress
from rich.table import Table

from quantwire.client import DEFAULT_URL, Client
from quantwire.files.arrow import apply_arrow
from quantwire.files.npy import apply_npy
from quantwire.files.parquet import apply_parquet
from quantwire.files.run import Job
from quantwire.files.safetensors import apply_safetensors
from quantwire.files.tensor_file import read_reference
from quantwire_protocol.codecs.json_values import literal
from quantwire_protocol.errors import ArgumentError, AuthError, QuantwireError, TransportError, show

app = typer.Typer(
    help="Runs quantization ops on a Quantwire server.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Url = Annotated[str, typer.Option(envvar="QUANTWIRE_URL", help="The server.")]
ApiKey = Annotated[str | None, typer.Option(envvar="QUANTWIRE_API_KEY", help="Its key, if it has one.")]

_KINDS = {
    **dict.fromkeys((".parquet", ".pq"), apply_parquet),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), apply_arrow),
    ".npy": apply_npy,
    ".safetensors": apply_safetensors,
}
_ADVICE: dict[type, str] = {
    TransportError: "; start one with quantwire-server, or point --url at it",
    AuthError: "; give it with --api-key or QUANTWIRE_API_KEY",
}


def _client(url: str, api_key: str | None) -> Client:
    # The server reads several keys from the same variable; any one of them will do.
    return Client(url, api_key=api_key and api_key.split(",")[0])


def _with_files(value: Any) -> Any:
    """Reads each `@file` reference, in a chain's steps too."""
    if isinstance(value, str) and value.startswith("@"):
        return literal(Path(value[1:]).read_text("utf-8-sig")) if value.endswith(".json") else read_reference(value)
    if isinstance(value, list) and all(isinstance(step, dict) for step in value):
        return [{name: _with_files(each) for name, each in step.items()} for step in value]
    return value


def _arguments(settings: list[str]) -> dict[str, Any]:
    arguments = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.partition("="))
        if name == "column":
            raise ArgumentError("column is not an argument of an op; give it as --column")
        if not equals or name in arguments or name in ("op", "out", "x"):
            raise ArgumentError(f"cannot use --set {show(setting)}; expected NAME=VALUE, once for each argument")
        arguments[name] = _with_files(_with_files(literal(value)))
    return arguments


@app.command()
def apply(
    op: Annotated[str, typer.Argument(metavar="OP", help="An op or a pipeline.")],
    source: Annotated[Path, typer.Argument(metavar="IN", help="A Parquet, Arrow, .npy or safetensors file.")],
    target: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The file to write, of IN's kind.")],
    column: Annotated[str | None, typer.Option(help="The tensor column; for safetensors, a name or a glob.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="JSON, a column or sibling tensor, or @FILE[:TENSOR]."),
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Runs an op or a pipeline over a file. OUT appears only on success, and may be IN."""
    started = time.monotonic()
    stream = _KINDS.get(source.suffix.lower())
    if stream is None:
        raise ArgumentError(f"cannot tell what {source} holds; expected a name that ends in {', '.join(_KINDS)}")
    if target.is_dir() or _KINDS.get(target.suffix.lower(), stream) is not stream:
        raise ArgumentError(f"OUT is {target}; expected a file of IN's kind, {source.suffix}")
    size, arguments = source.stat().st_size, _arguments(settings or [])
    console = Console(stderr=True)
    with (
        _client(url, api_key) as client,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        offered = client.ops()
        grains = {each["name"]: each.get("row_grain") for each in offered["ops"] + offered["pipelines"]}
        if op not in grains:
            raise ArgumentError(f"unknown op {show(op)}; expected one of {', '.join(grains)}")
        job = Job(client, op, source, target, column, arguments, grains[op], progress, progress.add_task(op, total=1))
        try:
            stream(job)
            job.publish()
        except (pa.ArrowException, json.JSONDecodeError) as error:
            raise ArgumentError(
                f"cannot convert {source}; check that it is a whole {source.suffix} file of known types: {error}"
            ) from None
        finally:
            job.discard()
    for note in job.notes:
        print(note)
    seconds = time.monotonic() - started
    print(f"{target}: {job.rows:,} rows, {decimal(size)} in {seconds:.1f} s, {decimal(int(size / seconds))}/s")


@app.command()
def ops(url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Lists the server's ops and pipelines, with their arguments."""
    with _client(url, api_key) as client:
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


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # So that drafts are removed.
    try:
        app()
    except (QuantwireError, OSError) as error:
        advice = _ADVICE.get(type(error), "")
        sys.exit(f"quantwire: {' '.join(str(error).split())}{advice}")


if __name__ == "__main__":
    main()
