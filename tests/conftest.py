import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import card

if card.CAPABILITY:
    card.install()
# Triton decides at import whether kernels compile or run in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from quantwire import Client
from tests.support.backends import BACKENDS, Local
from tests.support.server import running_server, write_pipelines

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=BACKENDS)
def local(request):
    """Each back end in turn, without a server."""
    return Local.named(request.param)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with running_server("--pipelines", write_pipelines(tmp_path_factory.mktemp("pipelines"))) as running:
        yield running


@pytest.fixture
def qw(server):
    with Client(server.url, retries=0) as client:
        yield client
