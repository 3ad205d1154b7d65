"""Swagger UI, served from this process. Every address in it is relative, so it works behind a path prefix."""

from importlib.resources import files

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

_FILES = {
    "/docs": files("quantwire_service.http") / "docs.html",
    **{
        f"/docs/{name}": files("fastapi_swagger.resources") / name
        for name in ("swagger-ui.css", "swagger-ui-bundle.js")
    },
}
PATHS = frozenset(_FILES)

router = APIRouter()


async def _serve(request: Request) -> FileResponse:
    return FileResponse(str(_FILES[request.scope["path"]]))


for _path in PATHS:
    router.get(_path)(_serve)
