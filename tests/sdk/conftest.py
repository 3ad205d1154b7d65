"""Every SDK test runs over HTTP and in process, and those of the clients also through shared memory."""

import subprocess
import sys

import pytest

from quantwire import Client
from tests.support.server import environment, running_server, write_pipelines

# Pieces of a few kilobytes, so that small files are cut many times.
COMMAND = (
    sys.executable,
    "-c",
    "import quantwire.files.run as r; r.PIECE_BYTES = 20_000; import quantwire.cli as c; c.main()",
)


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    return write_pipelines(tmp_path_factory.mktemp("local"))


def pytest_generate_tests(metafunc):
    if "transport" in metafunc.fixturenames:
        is_of_clients = metafunc.module.__name__.endswith(("test_client", "test_batches", "test_tables"))
        metafunc.parametrize("transport", ["http", "local", *["shared memory"] * is_of_clients])


@pytest.fixture(scope="session")
def sharing_server(pipelines):
    with running_server("--shared-memory", "--pipelines", pipelines) as server:
        yield server


@pytest.fixture
def qw(transport, server, pipelines, request, monkeypatch):
    if transport == "shared memory":
        monkeypatch.setattr("quantwire.transports.shared_memory.LEAST_SHARED_BYTES", 1)
        client = Client(request.getfixturevalue("sharing_server").url, retries=0, shared_memory=True)
    else:
        client = Client(server.url, retries=0) if transport == "http" else Client.local(pipelines=pipelines)
    with client:
        yield client


@pytest.fixture
def command(transport, server, pipelines, tmp_path):
    """Returns what the command prints: to stdout, or if it is to fail, to stderr."""

    def run(line, *more, fails=False, **options):
        arguments, variables = [*line.split(), *more], environment(COLUMNS="200")
        if "--url" not in arguments:
            arguments += ["--url", server.url] if transport == "http" else ["--pipelines", pipelines]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        finished = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, env=variables, text=True, **options)
        assert finished.returncode == fails, finished.stderr
        assert not list(tmp_path.glob(".*"))
        return finished.stderr.replace("quantwire: computing in this process\n", "") if fails else finished.stdout

    return run


@pytest.fixture
def apply(qw, tmp_path, monkeypatch):
    """What the command does, without a process for each run."""
    from quantwire.files import apply as files
    from quantwire.files.settings import Settings

    monkeypatch.chdir(tmp_path)
    for module in ("chunks", "parquet", "table_stream"):
        monkeypatch.setattr(f"quantwire.files.{module}.PIECE_BYTES", 2000)

    def run(op, source, target, *columns, **settings):
        given = Settings([f"{name}={value}" for name, value in settings.items()])
        return files.apply(qw.transport, op, tmp_path / source, tmp_path / target, list(columns), given, lambda _: None)

    return run
