"""SIGHUP. Every process makes the new configuration ready, and only then does any of them use it."""

import logging
import signal
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from quantwire_protocol.errors import StartError
from quantwire_service.runtime.board import Board
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.settings import Settings

log = logging.getLogger("quantwire")

Commit = Callable[[], None]
Prepare = Callable[[Configuration], Commit]
"""It raises if the configuration cannot serve, and changes nothing until what it returns is called."""


class HangUps:
    """From its making on, SIGHUP no longer ends the process. One that comes before `serve` waits for it."""

    def __init__(self) -> None:
        self._received: SimpleQueue[None] = SimpleQueue()  # A handler may use it at any moment.
        signal.signal(signal.SIGHUP, lambda *_: self._received.put(None))

    def serve(self, settings: Settings, prepare: Prepare, board: Board) -> None:
        in_background(partial(self._reload, settings, prepare, board))

    def _reload(self, settings: Settings, prepare: Prepare, board: Board) -> None:
        while True:
            self._received.get()
            while not self._received.empty():  # One reading serves them all.
                self._received.get()
            _reload_once(settings, prepare, board)


def in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="quantwire-reload", daemon=True).start()


def _reload_once(settings: Settings, prepare: Prepare, board: Board) -> None:
    try:
        prepare(configuration := Configuration.read(settings))()
    except Exception as error:
        board.has_reload_failed[0] = True
        log.error("reload failed, so the old pipelines and keys stay: %s", describe(error))
    else:
        board.has_reload_failed[0] = False
        log.info("reloaded, with %d pipelines and %d keys", len(configuration.pipelines), len(configuration.keys))


def describe(error: Exception) -> str:
    return " ".join(str(error).split()) if isinstance(error, StartError) else repr(error)
