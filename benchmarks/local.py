"""`Client.local` beside torch in the same process, under glibc's defaults; and the command without a server."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.kernels import SPIN_SECONDS
from benchmarks.timing import interleaved, save
from quantwire import Client
from quantwire_kernels.engine.sample_calls import random_array
from tests.support.bodies import fixed_lists

SHAPES = {
    "16 KiB": (1, 4096),
    "1 MiB": (64, 4096),
    "16 MiB": (1024, 4096),
    "16 MiB, width 1000": (4195, 1000),
    "256 MiB": (16_384, 4096),
}


def layer_norms(client, shape):
    arrays = [random_array("float32", each, seed) for seed, each in enumerate((shape, shape[1:], shape[1:]))]
    x, weight, bias = tensors = [torch.from_numpy(each) for each in arrays]
    runs = {
        "quantwire": partial(client.layer_norm, *arrays),
        "quantwire out": partial(client.layer_norm, *arrays, out=np.empty_like(arrays[0])),
        "quantwire torch": partial(client.layer_norm, *tensors),
        "torch": partial(torch.nn.functional.layer_norm, x, shape[1:], weight, bias),
    }
    for run in runs.values():
        np.testing.assert_allclose(run(), runs["torch"](), atol=1e-4)
    return interleaved(runs, 7, 0.05, pause=SPIN_SECONDS)


def command():
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"x": fixed_lists(random_array("float32", (1000, 384)))}), Path(folder, "in.parquet"))
        line = f"-m quantwire.cli apply dynamic_quantize in.parquet -o out.parquet --pipelines {os.devnull}"
        run = partial(subprocess.run, [sys.executable, *line.split()], cwd=folder, check=True, capture_output=True)
        return interleaved({"apply": run}, 2, least=3)["apply"]


def main():
    client = Client.local("cpu")
    sizes = [{"size": size, "seconds": layer_norms(client, shape)} for size, shape in SHAPES.items()]
    results = {"sizes": sizes, "apply_seconds": command()}
    print(results)
    save("local", results)


if __name__ == "__main__":
    main()
