"""What a server reads from files, at its start and again on SIGHUP. None of it needs a device, or torch."""

from dataclasses import dataclass

from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_kernels.engine.pipelines import Pipeline
from quantwire_service.runtime.keys import Keys
from quantwire_service.runtime.tls import Pem, read_certificate
from quantwire_service.settings import Settings


@dataclass(frozen=True, eq=False)
class Configuration:
    pipelines: dict[str, Pipeline]
    keys: Keys
    certificate: Pem | None
    is_pipelines_file_blank: bool
    """As it is for a moment while it is rewritten."""

    @classmethod
    def read(cls, settings: Settings) -> "Configuration":
        pipelines, path = load_pipelines(settings.pipelines), settings.pipelines
        # Read a second time, it may already be whole again.
        is_blank = path is not None and not pipelines and (not path.read_bytes().strip() or bool(load_pipelines(path)))
        return cls(pipelines, Keys(settings), read_certificate(settings), is_blank)
