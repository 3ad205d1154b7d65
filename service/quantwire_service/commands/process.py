"""How a server's process begins and ends."""

import logging
import os
from typing import NoReturn

from quantwire_service.runtime import malloc, tracing
from quantwire_service.settings import Settings


def configure_process(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("quantwire").setLevel(settings.log_level.upper())
    logging.getLogger("uvicorn.error").setLevel(settings.log_level.upper())
    tracing.drop_missing_propagators()
    malloc.keep_freed_memory(settings.max_inflight_bytes // 2 // settings.workers)


def end_process(status: int) -> NoReturn:
    """An orderly exit would wait for threads that may be stuck in a compiler or on a dead device."""
    logging.shutdown()
    os._exit(status)
