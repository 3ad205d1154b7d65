"""Installs the other servers and wrk into `.scratch`, from PyPI and Debian, and starts them at their best."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.server import ROOT, free_port, status_of, wait_until

SCRATCH = ROOT / ".scratch" / "rivals"
TRITON = SCRATCH / "python" / "pytriton" / "tritonserver"
LIBRARIES = SCRATCH / "debian" / "usr" / "lib" / "x86_64-linux-gnu"
WRK = SCRATCH / "debian" / "usr" / "bin" / "wrk"
# The nvidia-pytriton wheel holds the real server. With NumPy 2 its Python backend answers with empty tensors.
TRITON_PACKAGES = ("nvidia-pytriton==0.7.0", "numpy==1.26.4")
_CONFIG = f"""backend: "python"
input [{{name: "x", data_type: TYPE_FP32, dims: [-1, -1]}}]
output [{{name: "y", data_type: TYPE_FP32, dims: [-1, -1]}}]
instance_group [{{count: {os.cpu_count()}, kind: KIND_CPU}}]
"""


def install():
    if WRK.exists():
        return
    pip = [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--target", SCRATCH / "python"]
    subprocess.run([*pip, "--no-deps", *TRITON_PACKAGES], check=True)
    subprocess.run([*pip, "mosec==0.9.8"], check=True)
    stub = TRITON / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    for program in (*(TRITON / "bin").iterdir(), Path(shutil.copy(stub, TRITON / "backends" / "python"))):
        program.chmod(0o755)
    subprocess.run(["apt-get", "download", "libtcmalloc-minimal4", "libluajit-5.1-2", "wrk"], cwd=SCRATCH, check=True)
    for package in sorted(SCRATCH.glob("*.deb")):
        subprocess.run(["dpkg", "-x", package, SCRATCH / "debian"], check=True)


def _triton(port):
    model = SCRATCH / "models" / "norm"
    (model / "1").mkdir(parents=True, exist_ok=True)
    (model / "config.pbtxt").write_text(_CONFIG)
    shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1" / "model.py")
    return [
        *(
            TRITON / "bin" / "tritonserver",
            f"--model-repository={model.parent}",
            f"--backend-directory={TRITON}/backends",
        ),
        *("--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"),
        *("--pinned-memory-pool-byte-size=0", "--backend-config=python,shm-default-byte-size=67108864"),
    ]


@contextmanager
def running(name):
    """Yields the port. Each gets tcmalloc, which keeps freed memory as our malloc settings do."""
    port, python = free_port(), [sys.executable, "-m"]
    command, probe = {
        "triton": (_triton(port), "/v2/models/norm/ready"),
        "mosec": (
            [
                *python,
                "benchmarks.rivals.mosec_server",
                "--address=127.0.0.1",
                f"--port={port}",
                "--timeout=60000",
                "--max-request-size=67108864",
                "--log-level=error",
            ],
            "/",
        ),
        "fastapi": (
            [*python, "uvicorn", "benchmarks.rivals.plain_server:app", f"--port={port}", "--no-access-log"],
            "/docs",
        ),
        "echo": ([*python, "benchmarks.rivals.echo_server", str(port)], "/"),
    }[name]
    paths = os.pathsep.join(map(str, [SCRATCH / "python", ROOT, sysconfig.get_path("purelib")]))
    variables = os.environ | {
        "OMP_NUM_THREADS": "1",
        "LD_PRELOAD": str(LIBRARIES / "libtcmalloc_minimal.so.4"),
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "PYTHONUSERBASE": str(SCRATCH / "python"),  # Where mosec looks for its program.
        "MODEL_PATH": paths,
        **({"PYTHONHOME": sys.base_prefix} if name == "triton" else {"PYTHONPATH": paths}),
    }
    with (SCRATCH / f"{name}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, start_new_session=True)
    try:
        wait_until(lambda: process.poll() is not None or status_of(port, probe) == 200, 90)
        if process.poll() is not None:
            raise SystemExit(f"{name} did not start; see {log.name}")
        yield port
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
