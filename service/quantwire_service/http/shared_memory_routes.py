"""The Open Inference Protocol's system shared-memory extension."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request

from quantwire_protocol.codecs.json_values import load_object
from quantwire_protocol.codecs.windows import OFF, Window
from quantwire_protocol.errors import ArgumentError, MalformedError, show
from quantwire_service.runtime.regions import Region, SharedMemory

CALLER = "quantwire.caller"
"""The key under which a scope says whose request it is: None without a valid key."""
_MAX_BODY_BYTES = 4096
_MAX_NAME_LENGTH = 255


def _caller(request: Request) -> bytes:
    return request.scope[CALLER].digest  # type: ignore[no-any-return]


Caller = Annotated[bytes, Depends(_caller)]


async def _read_region(request: Request) -> Window:
    """With the segment's key for a name."""
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > _MAX_BODY_BYTES:
            raise MalformedError(f"the body has over {_MAX_BODY_BYTES} bytes; expected key, offset and byte_size")
    document = load_object(body)
    return Window.parse(document.get("key"), document.get("offset", 0), document.get("byte_size"))


def make_router(shared: SharedMemory | None) -> APIRouter:
    router = APIRouter()

    def turned_on() -> SharedMemory:
        if shared is None:
            raise ArgumentError(OFF)
        return shared

    @router.post("/systemsharedmemory/region/{name:path}/register")
    async def register(name: str, request: Request, caller: Caller) -> dict[str, Any]:
        memory, window = turned_on(), await _read_region(request)
        if not 0 < len(name) <= _MAX_NAME_LENGTH or not window.size:
            raise ArgumentError(f"found {show(name)} of {window.size} bytes; expected a short name and some bytes")
        memory.add(caller, name, await asyncio.to_thread(Region, *window))
        return {}

    for prefix in ("/systemsharedmemory", "/systemsharedmemory/region/{name:path}"):

        @router.get(f"{prefix}/status")
        async def status(caller: Caller, name: str = "") -> list[dict[str, Any]]:
            regions = turned_on().of(caller)
            return [
                {"name": each, "key": region.key, "offset": region.offset, "byte_size": region.size}
                for each, region in ({name: regions.find(name)} if name else regions.by_name).items()
            ]

        @router.post(f"{prefix}/unregister")
        async def unregister(caller: Caller, name: str = "") -> dict[str, Any]:
            regions = turned_on().of(caller)
            regions.by_name = {each: region for each, region in regions.by_name.items() if name not in ("", each)}
            return {}

    # perf_analyzer clears both kinds before it starts.
    @router.post("/cudasharedmemory/unregister")
    async def unregister_cuda() -> dict[str, Any]:
        return {}

    @router.get("/cudasharedmemory/status")
    async def cuda_status() -> list[Any]:
        return []

    return router
