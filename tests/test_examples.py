import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT, environment


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(
            path,
            id=path.stem,
            marks=[pytest.mark.models] * bool(re.search("from_pretrained|SentenceTransformer", path.read_text())),
        )
        for path in sorted((ROOT / "examples").glob("*.py"))
    ],
)
def test_example(server, script):
    """Each example checks its own result."""
    before = server.metric("quantwire_calls_total")
    subprocess.run([sys.executable, script, server.url], env=environment(), check=True)
    assert server.metric("quantwire_calls_total") > before
    assert server.http.get("/readyz").json()["backend"] in ("cpu", "triton")
