"""The same app as a Ray Serve deployment, one GPU a replica. Placement, routing and restarts are Ray's."""

import asyncio
import os
from typing import Self

import ray
from pydantic import Field, model_validator
from pydantic_settings import SettingsConfigDict
from ray import serve

from quantwire_service.commands.process import configure_process
from quantwire_service.commands.serve import DRAIN_SECONDS
from quantwire_service.http.app import App
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.runtime.service import Service
from quantwire_service.settings import Settings


class RaySettings(Settings):
    """Deploys Quantwire on the Ray cluster that this machine is part of, and exits once it serves."""

    model_config = SettingsConfigDict(cli_prog_name="quantwire-ray")

    device: str = Field("cuda", pattern=r"^(cpu|cuda)$", description="cuda gives each replica a GPU")
    min_replicas: int = Field(1, ge=1)
    max_replicas: int = Field(8, ge=1)
    call_timeout: float = Field(300, gt=0, description="seconds until Ray cuts a call off, stalled or not")

    @model_validator(mode="after")
    def _refuse_one_host_flags(self) -> Self:
        if self.uds or self.shared_memory or self.workers > 1 or self.ssl_certfile:
            raise ValueError("--uds, --shared-memory, --workers and TLS are for quantwire-server; Ray has its proxies")
        return self

    @property
    def is_private(self) -> bool:
        # Behind HAProxy, Ray has every replica listen on all interfaces.
        return super().is_private and os.getenv("RAY_SERVE_ENABLE_HA_PROXY") != "1"


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        configure_process(settings)
        self._service = Service(settings, Configuration.read(settings))
        await asyncio.to_thread(self._service.warm)
        self.check_health()
        self._watcher = asyncio.create_task(self._service.watch())

    def __serve_build_asgi_app__(self) -> App:
        return App(self._service)

    def check_health(self) -> None:
        if self._service.failure:
            raise RuntimeError(self._service.failure)


def deploy(settings: RaySettings) -> None:
    scaling = {"min_replicas": settings.min_replicas, "max_replicas": max(settings.min_replicas, settings.max_replicas)}
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="quantwire",
        ray_actor_options={"num_gpus": int(settings.device == "cuda"), "num_cpus": 1},
        autoscaling_config={**scaling, "target_ongoing_requests": 4},
        max_ongoing_requests=64,
        health_check_period_s=2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
    )
    ray.init(address=os.getenv("RAY_ADDRESS", "auto"))
    serve.start(http_options={"host": settings.host, "port": settings.port, "request_timeout_s": settings.call_timeout})
    serve.run(deployment.bind(settings), name="quantwire")
