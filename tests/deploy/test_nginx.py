import subprocess

import numpy as np
import pytest

from quantwire import Client
from tests.support.load import survives
from tests.support.server import ROOT, free_port, running_server, status_of, wait_until

pytestmark = pytest.mark.deploy


def test_killing_one_of_two_servers_loses_no_call(tmp_path):
    flags, port = ("--device", "cpu", "--api-key", "key"), free_port()
    with running_server(*flags) as first, running_server(*flags) as second:
        shipped = (ROOT / "deploy" / "nginx.conf").read_text()
        for old, new in (("gpu0:8000", first.port), ("gpu1:8000", second.port), (" 8080", port)):
            assert old in shipped
            shipped = shipped.replace(old, f" 127.0.0.1:{new}")
        (tmp_path / "nginx.conf").write_text(shipped.replace("/tmp/", f"{tmp_path}/"))
        with subprocess.Popen(["nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf", "-g", "daemon off;"]) as nginx:
            try:
                wait_until(lambda: status_of(port, "/readyz") == 200)
                client = Client(f"http://127.0.0.1:{port}", api_key="key")
                assert (client.scale(np.zeros(20 << 20, np.float32), bias=1) == 1).all()

                def kill():
                    for server in (first, second):
                        server.http.headers["Authorization"] = "Bearer key"
                        assert server.metric("quantwire_calls_total") > 0
                    first.process.kill()

                survives(client, kill, calls_after=500)
            finally:
                nginx.terminate()
