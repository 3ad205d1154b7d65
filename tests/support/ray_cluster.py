"""Two Ray nodes on this machine: deploys Quantwire, times it, kills a replica under load, and prints JSON.

Ray asks cloud metadata addresses and listens on every interface, so this runs only in a network namespace
that has nothing but loopback. `run_isolated` makes one, and its processes end with it.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.timing import interleaved
from quantwire import Client
from tests.support.load import survives
from tests.support.server import ROOT, environment, status_of, wait_until

PROGRAMS = Path(sys.executable).parent
URL = "http://127.0.0.1:8000"
FAST_WAY = {"RAY_SERVE_ENABLE_HA_PROXY": "1", "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"}


def run_isolated(**variables):
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        isolate = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        script = 'ip link set lo up && "$0" -m tests.support.ray_cluster'
        variables["RAY_SERVE_LOG_TO_STDERR"] = "1"  # `who_answers` reads it, and the fast way turns it off.
        variables = environment(HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0", **variables)
        subprocess.run([*isolate, "sh", "-c", script, sys.executable], cwd=ROOT, env=variables, check=True, timeout=400)
        return json.loads(Path(home, "report.json").read_text())


def start_nodes():
    start = [PROGRAMS / "ray", "start", "--num-cpus=1", "--object-store-memory=300000000", "--disable-usage-stats"]
    subprocess.run(
        [*start, "--head", "--port=6379", "--node-ip-address=127.0.0.1", "--include-dashboard=false"], check=True
    )
    subprocess.run([*start, "--address=127.0.0.1:6379", "--node-ip-address=127.0.0.2"], check=True)


def replicas():
    from ray.serve.context import _get_global_client

    details = _get_global_client().get_serve_details()["applications"]["quantwire"]["deployments"]["quantwire"]
    return [each for each in details["replicas"] if each["state"] == "RUNNING"]


def who_answers(pids):
    """Which of these replicas logs a refusal. Start times would not tell them apart: they count in 10 ms steps."""
    name = secrets.token_hex(8)
    with suppress(httpx.HTTPError):
        httpx.post(f"{URL}/v1/ops/{name}", headers={"Authorization": "Bearer key"}, timeout=30)
    logs = Path(os.environ["RAY_TMPDIR"], "ray", "session_latest", "logs")
    time.sleep(0.2)  # Ray's own thread writes the file.
    return next((pid for pid in pids if any(name in log.read_text() for log in logs.glob(f"worker-*-{pid}.err"))), None)


def main():
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        sys.exit("this must run in a network namespace with nothing but loopback")
    import ray

    start_nodes()
    deploy = [PROGRAMS / "quantwire-ray", "--device=cpu", "--min-replicas=2", "--max-replicas=2"]
    refused = subprocess.run([*deploy, "--host=0.0.0.0"], capture_output=True, text=True).stderr
    subprocess.run([*deploy, "--api-key=key"], check=True)
    ray.init(address="auto")
    wait_until(lambda: status_of(8000, "/readyz") == 200 and len(replicas()) == 2, 90)
    client, before = Client(URL, api_key="key"), replicas()
    pids, answered = [each["pid"] for each in before], []

    def kill():
        # Ray prefers the nearest replica, so the one to kill is the one that has been answering.
        answered.append(wait_until(lambda: who_answers(pids)))
        os.kill(answered[0], signal.SIGKILL)
        answered.append(wait_until(lambda: who_answers(pids), 60))

    arrays = {
        "16 KiB": np.ones((1, 4096), np.float32),
        "1 MiB": np.ones((64, 4096), np.float32),
        "16 MiB": np.ones((1024, 4096), np.float32),
    }
    report = {
        "without_key_at_start": refused,
        "without_key_in_a_call": status_of(8000, "/v1/ops"),
        "nodes": len({each["node_id"] for each in before}),
        "seconds": interleaved({size: lambda x=x: client.layer_norm(x) for size, x in arrays.items()}, 3, 0.5),
        "calls_around_the_kill": survives(client, kill),
        "replicas_that_answered": len(set(answered)),
    }
    wait_until(lambda: len({each["pid"] for each in replicas()} - {answered[0]}) == 2, 90)
    Path.home().joinpath("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
