"""The FastAPI app: health, metrics, and what the server offers, natively and under /v2."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from quantwire_kernels.engine import catalog
from quantwire_protocol import VERSION
from quantwire_protocol.codecs.json_payloads import MAX_LIST_BYTES
from quantwire_protocol.codecs.json_values import MAX_JSON_BYTES
from quantwire_protocol.errors import ArgumentError, MalformedError, NotFoundError, QuantwireError, show
from quantwire_service.http import docs_page, kserve_routes, openapi, shared_memory_routes
from quantwire_service.http.reply import error_reply
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.runtime.service import Service


def _refuse(error: QuantwireError, status: int, more_headers: Mapping[str, str] | None = None) -> Response:
    headers, (body,) = error_reply(error)
    return Response(body, status, {name.decode(): value.decode() for name, value in headers} | dict(more_headers or {}))


def make_api(service: Service) -> FastAPI:
    # Its own telemetry would trace every probe.
    quiet: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    api = FastAPI(title="Quantwire", version=VERSION, openapi_url=None, redirect_slashes=False, telemetry=quiet)

    @lru_cache(1)
    def offered(configuration: Configuration) -> dict[str, Any]:
        return catalog.offered(
            configuration.pipelines,
            max_body_bytes=service.settings.max_body_bytes,
            max_inflight_bytes=service.settings.max_inflight_bytes,
            max_json_bytes=MAX_JSON_BYTES,
            max_json_list_bytes=MAX_LIST_BYTES,
        )

    @api.exception_handler(QuantwireError)
    async def refused(request: Request, error: QuantwireError) -> Response:
        is_kserve = request.scope["path"].startswith("/v2/")
        return _refuse(error, 400 if is_kserve and error.status == ArgumentError.status else error.status)

    @api.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        if error.status_code == 405 or (path.startswith("/v1/ops/") and request.method != "POST"):
            allowed = (error.headers or {}).get("Allow", "POST")
            wrong = MalformedError(f"{show(path)} does not take {request.method}; expected {allowed}")
            return _refuse(wrong, 405, {"Allow": allowed})
        return _refuse(NotFoundError(f"there is no route {show(path)}; see /docs"), error.status_code)

    @api.get("/healthz", tags=["health"], operation_id="healthz")
    async def healthz() -> dict[str, str]:
        """Passes unless the device has failed."""
        service.require_alive()
        return {"status": "ok"}

    @api.get("/readyz", tags=["health"], operation_id="readyz")
    async def readyz() -> dict[str, str | None]:
        """Passes once every op is warm and has matched the reference, until the server drains or fails."""
        service.require_ready()
        return service.describe()

    @api.get(
        "/metrics", tags=["health"], operation_id="metrics", response_class=Response, openapi_extra=openapi.NEEDS_KEY
    )
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(service.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    @api.get("/v1/ops", tags=["ops"], operation_id="list_ops", openapi_extra=openapi.NEEDS_KEY)
    async def ops() -> dict[str, Any]:
        """The ops and pipelines with their arguments, and the server's limits."""
        return offered(service.configuration)

    @api.get("/openapi.json", include_in_schema=False)
    async def description(request: Request) -> JSONResponse:
        """Anyone may read it, but only a caller with a key is told of the pipelines."""
        pipelines = offered(service.configuration)["pipelines"] if request.scope[shared_memory_routes.CALLER] else []
        return JSONResponse(openapi.with_ops(api.openapi(), pipelines), headers={"Vary": "Authorization"})

    api.include_router(docs_page.router, include_in_schema=False)
    for router in (kserve_routes.make_router(service), shared_memory_routes.make_router(service.shared_memory)):
        api.include_router(router, prefix="/v2", include_in_schema=False)
    return api
