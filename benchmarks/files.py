"""`quantwire apply` on Parquet files of 2 GiB and a tenth of that: its peak memory and its rate."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.timing import save
from tests.support.bodies import fixed_lists
from tests.support.server import running_server

WIDTH, ROWS = 384, 1_400_000


def write(path, rows):
    """With pyarrow's default row groups of a million rows, which a reader must not load whole."""
    x = np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)
    pq.write_table(pa.table({"id": np.arange(rows), "x": fixed_lists(x)}), path)


def apply(url, folder, rows):
    source = folder / "in.parquet"
    # In a process of its own, since a child's peak memory starts from its parent's.
    subprocess.run(
        [sys.executable, "-c", f"from benchmarks.files import write; write({str(source)!r}, {rows})"], check=True
    )
    command = ["-m", "quantwire.cli", "apply", "dynamic_quantize", source, "-o", folder / "out.parquet", "--url", url]
    started = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *command], os.environ), 0)
    assert status == 0 and pq.read_metadata(folder / "out.parquet").num_rows == rows
    return {
        "file_mib": source.stat().st_size / 2**20,
        "peak_mib": usage.ru_maxrss / 1024,
        "seconds": time.monotonic() - started,
    }


def main():
    with running_server("--device", "cpu") as server, tempfile.TemporaryDirectory() as folder:
        runs = [apply(server.url, Path(folder), rows) for rows in (ROWS // 10, ROWS)]
    print(runs)
    save("files", {"runs": runs})


if __name__ == "__main__":
    main()
