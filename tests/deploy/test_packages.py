"""The project as others install it, run outside the checkout."""

import os
import site
import subprocess
import sys

import pytest

from tests.support.server import ROOT, running_server

pytestmark = pytest.mark.deploy
JOB = "import sys, numpy, quantwire; print(quantwire.Client(sys.argv[1]).layer_norm(numpy.float32([1, 3]), epsilon=0))"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package, programs = f"git+file://{ROOT}", tmp_path / "venv" / "bin"
    if source == "wheel":  # By way of the sdist.
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    subprocess.run([programs / "pip", "install", "-q", "-c", ROOT / "constraints.txt", package], check=True)
    assert b"torch" not in subprocess.check_output([programs / "pip", "freeze"])
    bare = subprocess.run([programs / "quantwire-server"], capture_output=True, text=True)
    assert bare.returncode == 1 and "quantwire[server]" in bare.stderr
    (tmp_path / "none.yaml").touch()
    bare = subprocess.run([programs / "quantwire", "ops", "--pipelines", "none.yaml"], capture_output=True, text=True)
    assert bare.returncode == 1 and "quantwire[local]" in bare.stderr
    # The server's dependencies are lent from this environment, which spares installing torch again.
    (own,) = tmp_path.glob("venv/lib/*/site-packages")
    lent = os.pathsep.join([str(own), *site.getsitepackages()])
    with running_server(command=[programs / "quantwire-server"], PYTHONPATH=lent) as server:
        assert server.http.get("/readyz").json()["fallback"] is None
        assert subprocess.check_output([programs / "python", "-c", JOB, server.url]).strip() == b"[-1.  1.]"
        assert b"layer_norm" in subprocess.check_output([programs / "quantwire", "ops", "--url", server.url])
