import itertools

import pytest

import quantwire


@pytest.fixture(scope="session")
def here():
    return quantwire.Client.local("cpu")


@pytest.fixture
def convert(here, tmp_path):
    """Returns the new folder and the report. It leaves no draft behind, and on failure no folder."""
    numbers = itertools.count()

    def run(source, to, client=here, **options):
        target = tmp_path / f"out{next(numbers)}"
        try:
            return target, quantwire.convert(source, target, to, client, **options)
        except Exception:
            assert not target.exists()
            raise
        finally:
            assert not list(tmp_path.glob(".*"))

    return run


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("quantwire.checkpoints.transfers.PIECE_ELEMENTS", 1000)
    monkeypatch.setattr("quantwire.files.tensor_file._MAPPED_BYTES", 1000)
