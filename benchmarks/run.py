"""`make bench`: every CPU benchmark, each in a process of its own, then the tables and the chart."""

import subprocess
import sys

CALLS = ["servers", "one_host", "tls", "ways_in", "local", "card", "soak"]
WORK = ["embeddings", "kernels", "sweep", "files", "checkpoints", "checkpoint_quality"]

if __name__ == "__main__":
    for name in [*(sys.argv[1:] or CALLS + WORK), "report"]:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
