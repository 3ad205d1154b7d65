"""`quantwire.convert`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from quantwire.checkpoints.report import Report
from quantwire.client import AsyncClient, Client
from quantwire_protocol.weights import TargetFormat


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    to: TargetFormat = "w4a16",
    client: Client | AsyncClient | None = None,
    *,
    group_size: int | None = None,
    skip: str | Sequence[str] = (),
    signed_scales: bool = False,
    report: str | os.PathLike[str] | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Report:
    """Converts a Hugging Face checkpoint folder, and returns the report. It blocks, with either kind of client.

    Args:
        source: A folder with `config.json` and safetensors weights, as floats or in a format that is read.
        target: A new folder, which appears only on success.
        to: A float dtype, or a format of compressed-tensors.
        client: Whatever computes. By default, this process's CPU.
        group_size: How many weights of a row share a scale. By default the largest usual size that fits.
        skip: Globs on the names of modules to leave unquantized.
        signed_scales: For w4a16, scales that take the sign of their extreme. One path of vLLM misreads them.
        report: A file for the report, as JSON.
        on_progress: Called with each further fraction of the work that is done.
    """
    # With what they import, these would slow every start of the SDK.
    from quantwire.checkpoints.conversion import Conversion
    from quantwire.checkpoints.options import Options

    options = Options(to, group_size, [skip] if isinstance(skip, str) else list(skip or ()), signed_scales)
    paths = Path(source).expanduser(), Path(target).expanduser()
    conversion = Conversion(*paths, options, None if report is None else Path(report).expanduser())
    return conversion.run((client or Client.local("cpu")).transport, on_progress)
