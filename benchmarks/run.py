"""`make bench`: every CPU benchmark, each in a process of its own, then the tables and the chart."""

import subprocess
import sys

if __name__ == "__main__":
    for name in [
        *(
            sys.argv[1:]
            or [
                "servers",
                "one_host",
                "ways_in",
                "local",
                "embeddings",
                "card",
                "kernels",
                "sweep",
                "files",
                "soak",
                "checkpoints",
                "checkpoint_quality",
            ]
        ),
        "report",
    ]:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
