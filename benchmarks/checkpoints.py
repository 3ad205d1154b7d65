"""`quantwire convert` beside llm-compressor, as whole processes, on a sharded checkpoint of 2 GiB."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rivals import llm_compressor
from benchmarks.timing import save

ROOT = Path(__file__).parents[1]
PEER = ROOT / ".scratch" / "rivals" / "llmc"
PEER_PACKAGES = ("torch==2.13.0", "llmcompressor==0.15.0", "compressed-tensors==0.20.1")
ROUNDS = 3


def install_peer():
    if not (done := PEER / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        subprocess.run([PEER / "bin" / "pip", "install", "-q", *PEER_PACKAGES], check=True)
        done.touch()


def write_source(folder):
    """The shapes of TinyLlama 1.1B, with random weights."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16).save_pretrained(
        folder, max_shard_size="512MB"
    )


def command(who, source, target, format, *more):
    if who == "peer":
        return [PEER / "bin" / "python", llm_compressor.__file__, source, target, format, *more]
    return [sys.executable, "-m", "quantwire.cli", "convert", source, "-o", target, "--to", format, *more]


def timed(arguments):
    """Nothing that an earlier run wrote is still on its way to the disk."""
    os.sync()
    with tempfile.TemporaryFile() as log:
        started = time.monotonic()
        _, status, usage = os.wait4(subprocess.Popen(arguments, stdout=log, stderr=log).pid, 0)
        seconds = time.monotonic() - started
        log.seek(0)
        assert status == 0, log.read().decode()
    return {"seconds": seconds, "peak_mib": usage.ru_maxrss / 1024}


def compare(source, target, format):
    """Medians. The peer's output is left in `target`, and in the page cache."""
    runs = {"quantwire": [], "peer": []}
    for _ in range(ROUNDS):
        for who in runs:
            shutil.rmtree(target, ignore_errors=True)
            runs[who].append(timed(command(who, source, target, format)))
    return {who: {key: statistics.median(run[key] for run in own) for key in own[0]} for who, own in runs.items()}


def main():
    install_peer()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        source, quantized, floats = (Path(folder, name) for name in ("source", "quantized", "floats"))
        # In a process of its own, since a child's peak memory starts from its parent's.
        script = f"from benchmarks.checkpoints import write_source; write_source({str(source)!r})"
        subprocess.run([sys.executable, "-c", script], check=True)
        for format in llm_compressor.SCHEMES:
            there = compare(source, quantized, format)
            back = compare(quantized, floats, "bfloat16")
            rows.append({"format": format, "quantize": there, "dequantize": back})
            print(json.dumps(rows[-1]), flush=True)
    save("checkpoints", {"formats": rows})


if __name__ == "__main__":
    main()
