"""The Open Inference Protocol's routes, apart from `infer`."""

from functools import lru_cache
from typing import Any

from fastapi import APIRouter

from quantwire_kernels.engine.catalog import unknown_op
from quantwire_protocol import VERSION
from quantwire_protocol.codecs import kserve
from quantwire_protocol.errors import NotFoundError, show
from quantwire_service.http import kserve_models
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.runtime.service import Service


def make_router(service: Service) -> APIRouter:
    router = APIRouter()

    @lru_cache(1)
    def models_of(configuration: Configuration) -> dict[str, kserve_models.Model]:
        return kserve_models.models(configuration.pipelines)

    def model(name: str, version: str) -> kserve_models.Model:
        if name not in (models := models_of(service.configuration)):
            raise unknown_op(name, service.configuration.pipelines)
        if version != kserve.VERSION:
            raise NotFoundError(f"there is no version {show(version)}; every model has version {kserve.VERSION}")
        return models[name]

    @router.get("")
    @router.get("/")
    async def server() -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration", "parameters"]
        extensions += ["system_shared_memory"] if service.shared_memory else []
        return {"name": "quantwire", "version": VERSION, "extensions": extensions}

    @router.get("/health/live")
    async def live() -> dict[str, bool]:
        service.require_alive()
        return {"live": True}

    @router.get("/health/ready")
    async def ready() -> dict[str, bool]:
        service.require_ready()
        return {"ready": True}

    @router.post("/repository/index")
    async def index() -> list[dict[str, str]]:
        status = "READY" if service.phase == "ready" else "UNAVAILABLE"
        return [
            {"name": name, "version": kserve.VERSION, "state": status, "reason": ""}
            for name in models_of(service.configuration)
        ]

    for prefix in ("/models/{name}", "/models/{name}/versions/{version}"):

        @router.get(prefix)
        async def metadata(name: str, version: str = kserve.VERSION) -> dict[str, Any]:
            return model(name, version).metadata()

        @router.get(f"{prefix}/config")
        async def config(name: str, version: str = kserve.VERSION) -> dict[str, Any]:
            return model(name, version).config()

        @router.get(f"{prefix}/ready")
        async def model_ready(name: str, version: str = kserve.VERSION) -> dict[str, Any]:
            model(name, version)
            service.require_ready()
            return {"name": name, "ready": True}

    return router
