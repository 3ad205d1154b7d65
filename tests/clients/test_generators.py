"""Three generators each make a client of the API description, which compiles and makes calls."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.server import ROOT, environment

pytestmark = pytest.mark.clients

CALLERS, TOOLS = Path(__file__).with_name("callers"), ROOT / ".scratch" / "clients"
EXPECTED = [[2, 4], [3, 6], [[-128, 127]], 384]
"""Of `scale` on float32, of `scale` on float16, of a chain, and the width of a pipeline's result."""


@pytest.fixture
def run(server, tmp_path):
    (tmp_path / "openapi.json").write_bytes(server.http.get("/openapi.json").content)

    def run(*command, **variables):
        done = subprocess.run(command, cwd=tmp_path, env=environment(**variables), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run


def test_typescript(run, server, tmp_path):
    (tmp_path / "node_modules").symlink_to(TOOLS / "node_modules")
    (tmp_path / "call.mts").write_bytes((CALLERS / "call.mts").read_bytes())
    run("node_modules/.bin/openapi-typescript", "openapi.json", "-o", "schema.mts")
    run("node_modules/.bin/tsc", "--strict", "--module", "nodenext", "--target", "es2022", "call.mts")
    assert json.loads(run("node", "call.mjs", server.url)) == EXPECTED


def test_python(run, server):
    programs = TOOLS / "python" / "bin"
    run(
        programs / "openapi-python-client",
        "generate",
        "--path",
        "openapi.json",
        "--meta",
        "none",
        "--output-path",
        "generated",
        PATH=str(programs),
    )
    assert json.loads(run(programs / "python", CALLERS / "call.py", server.url, PYTHONPATH=".")) == EXPECTED


def test_java(run, server, tmp_path):
    (jar,) = (TOOLS / "python").rglob("openapi-generator*.jar")  # It also holds Jackson, which the client needs.
    run(
        "java",
        "-jar",
        jar,
        "generate",
        "-g",
        "java",
        "--library",
        "native",
        "-i",
        "openapi.json",
        "-p",
        "openApiNullable=false,useJakartaEe=true",
    )
    classes = (
        f"{jar}:/usr/share/java/jakarta-annotation-api.jar:/usr/share/java/httpcore.jar:/usr/share/java/httpmime.jar"
    )
    run(
        "javac",
        "-proc:none",
        "-cp",
        classes,
        "-d",
        "classes",
        CALLERS / "Call.java",
        *(tmp_path / "src" / "main").rglob("*.java"),
    )
    assert json.loads(run("java", "-cp", f"{classes}:classes", "Call", server.url)) == EXPECTED
