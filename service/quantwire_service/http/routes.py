"""The FastAPI app: health, metrics, and what the server offers, natively and under /v2."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from quantwire_protocol import VERSION
from quantwire_protocol.codecs import kserve
from quantwire_protocol.errors import MalformedError, NotFoundError, QuantwireError, show
from quantwire_protocol.ops import OPS
from quantwire_service import catalog
from quantwire_service.http import openapi
from quantwire_service.http import reply as wire
from quantwire_service.runtime.service import State


def unknown_op(state: State, name: str) -> NotFoundError:
    return NotFoundError(f"unknown op {show(name)}; expected one of {', '.join([*OPS, *state.pipelines])}")


def _refuse(error: QuantwireError, status: int, more_headers: Mapping[str, str] | None = None) -> Response:
    headers, (body,) = wire.error_reply(error)
    return Response(body, status, {name.decode(): value.decode() for name, value in headers} | dict(more_headers or {}))


def make_api(state: State) -> FastAPI:
    api = FastAPI(title="Quantwire", version=VERSION, redoc_url=None, redirect_slashes=False)
    offered = catalog.offered(state.pipelines, state.settings)

    @api.exception_handler(QuantwireError)
    async def refused(_: Request, error: QuantwireError) -> Response:
        return _refuse(error, error.status)

    @api.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        if error.status_code == 405 or (path.startswith("/v1/ops/") and request.method != "POST"):
            allowed = (error.headers or {}).get("Allow", "POST")
            wrong = MalformedError(f"{show(path)} does not take {request.method}; expected {allowed}")
            return _refuse(wrong, 405, {"Allow": allowed})
        return _refuse(NotFoundError(f"there is no route {show(path)}; see /docs"), error.status_code)

    @api.get("/healthz", tags=["health"])
    async def healthz() -> dict[str, str]:
        """Passes unless the device has failed."""
        state.require_alive()
        return {"status": "ok"}

    @api.get("/readyz", tags=["health"])
    async def readyz() -> dict[str, str | None]:
        """Passes once every op is warm and has matched the reference, until the server drains or fails."""
        state.require_ready()
        return state.describe()

    @api.get("/metrics", tags=["health"], response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(state.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @api.get("/v1/ops", tags=["ops"])
    async def ops() -> dict[str, Any]:
        """The ops and pipelines with their arguments, and the server's limits."""
        return offered

    api.include_router(_inference_routes(state), prefix="/v2", include_in_schema=False)
    document = openapi.with_ops(api.openapi())
    api.openapi = lambda: document  # type: ignore[method-assign]
    return api


def _inference_routes(state: State) -> APIRouter:
    router = APIRouter()
    models = catalog.models(state.pipelines)

    def model(name: str, version: str) -> catalog.Model:
        if name not in models:
            raise unknown_op(state, name)
        if version != kserve.VERSION:
            raise NotFoundError(f"there is no version {show(version)}; every model has version {kserve.VERSION}")
        return models[name]

    @router.get("")
    @router.get("/")
    async def server() -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration", "parameters"]
        return {"name": "quantwire", "version": VERSION, "extensions": extensions}

    @router.get("/health/live")
    async def live() -> dict[str, bool]:
        state.require_alive()
        return {"live": True}

    @router.get("/health/ready")
    async def ready() -> dict[str, bool]:
        state.require_ready()
        return {"ready": True}

    @router.post("/repository/index")
    async def index() -> list[dict[str, str]]:
        status = "READY" if state.phase == "ready" else "UNAVAILABLE"
        return [{"name": name, "version": kserve.VERSION, "state": status, "reason": ""} for name in models]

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
            state.require_ready()
            return {"name": name, "ready": True}

    return router
