"""Real servers in processes of their own, on loopback."""

import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".scratch" / "tools" / "bin"
SERVER = (sys.executable, "-m", "quantwire_service.commands.main")

WEIGHT = np.linspace(0.5, 2, 384, dtype=np.float32)
BIAS = np.linspace(-1, 1, 384, dtype=np.float32)
PIPELINES = """\
embed_int8:
  tensors: model.safetensors
  input: {dtype: float32, shape: [-1, 384]}
  steps:
    - {op: layer_norm, weight: ln.weight, bias: ln.bias, epsilon: 1e-5}
    - {op: dynamic_quantize, dtype: int8}
"""


def write_pipelines(folder, text=PIPELINES):
    save_file({"ln.weight": WEIGHT, "ln.bias": BIAS}, folder / "model.safetensors")
    (folder / "pipelines.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "pipelines.yaml"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(**more):
    """Finds this checkout's packages, installed or not."""
    paths = [
        ROOT,
        *(ROOT / name for name in ("clients", "kernels", "protocol", "service")),
        os.getenv("PYTHONPATH", ""),
    ]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("QUANTWIRE_", "TRITON_INT"))}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, paths)).rstrip(os.pathsep)} | more


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


UNVERIFIED = httpx.create_ssl_context(verify=False)


def status_of(port, path, scheme="http"):
    kind = partial(http.client.HTTPSConnection, context=UNVERIFIED) if scheme == "https" else http.client.HTTPConnection
    connection = kind("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


class Running:
    def __init__(self, process, port, log, scheme="http"):
        self.process, self.port, self._log, self._scheme = process, port, log, scheme
        self.url = f"{scheme}://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, verify=UNVERIFIED)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def is_ready(self):
        assert self.process.poll() is None, self.log
        return status_of(self.port, "/readyz", self._scheme) == 200

    def fresh_metric(self, series):
        """Over a new connection, which any worker may take."""
        with httpx.Client(base_url=self.url, headers=self.http.headers, verify=UNVERIFIED) as client:
            return self.metric(series, client)

    def metric(self, series, client=None):
        lines = (client or self.http).get("/metrics").text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(series))

    def reload(self):
        """Returns the line that says how it went."""
        before = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        return wait_until(lambda: re.search(r"reload(ed| failed).*", self.log[before:]), 60)[0]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=20)


@contextmanager
def running_server(*flags, command=SERVER, wait=True, port=None, **variables):
    port = port or free_port()
    with tempfile.NamedTemporaryFile("w") as log:
        arguments = [*command, "--port", str(port), *map(str, flags)]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment(**variables))
        running = Running(process, port, log, "https" if "--ssl-certfile" in flags else "http")
        try:
            if wait:
                wait_until(running.is_ready, 300)
            yield running
        finally:
            running.http.close()
            with suppress(ProcessLookupError):
                process.kill()
            process.wait()
