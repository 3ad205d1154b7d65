"""What a server reads from files, at its start and again on SIGHUP. None of it needs a device, or torch."""

from dataclasses import dataclass

from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_kernels.engine.pipelines import Pipeline
from quantwire_service.runtime.keys import Keys
from quantwire_service.settings import Settings


@dataclass(frozen=True, eq=False)
class Configuration:
    pipelines: dict[str, Pipeline]
    keys: Keys

    @classmethod
    def read(cls, settings: Settings) -> "Configuration":
        return cls(load_pipelines(settings.pipelines), Keys(settings))
