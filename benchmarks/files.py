"""`quantwire apply` on Parquet files and folders of 2 GiB and a tenth of that: its peak memory and its rate."""

import itertools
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


def write_folder(folder, rows):
    """Parts of a tenth of the larger folder's size, in two partitions."""
    for index in range(rows * 10 // ROWS):
        (partition := Path(folder, f"half={index % 2}")).mkdir(parents=True, exist_ok=True)
        write(partition / f"part-{index}.parquet", ROWS // 10)


def apply(url, op, source, target):
    command = ["-m", "quantwire.cli", "apply", op, source, "-o", target, "--url", url]
    started = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *command], os.environ), 0)
    assert status == 0
    size = sum(path.stat().st_size for path in (source, *source.rglob("*")) if path.is_file())
    what = f"`apply {op}` on a {'folder' if source.is_dir() else 'file'}"
    return {
        "what": what,
        "mib": size / 2**20,
        "peak_mib": usage.ru_maxrss / 1024,
        "seconds": time.monotonic() - started,
    }


def runs(url):
    for (writer, suffix), rows in itertools.product((("write", ".parquet"), ("write_folder", "")), (ROWS // 10, ROWS)):
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, f"in{suffix}"), Path(folder, f"out{suffix}")
            # In a process of its own, since a child's peak memory starts from its parent's.
            script = f"from benchmarks.files import {writer}; {writer}({str(source)!r}, {rows})"
            subprocess.run([sys.executable, "-c", script], check=True)
            yield apply(url, "dynamic_quantize", source, target)
            assert pq.ParquetDataset(target).read(["id"]).num_rows == rows
            if not suffix:
                yield apply(url, "stats", source, Path(folder, "ranges.safetensors"))


def main():
    with running_server("--device", "cpu") as server:
        results = sorted(runs(server.url), key=lambda run: run["what"])
    print(*results, sep="\n")
    save("files", {"runs": results})


if __name__ == "__main__":
    main()
