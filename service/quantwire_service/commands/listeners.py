"""The sockets that a server listens on."""

import errno
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quantwire_protocol.errors import StartError
from quantwire_service.settings import Settings

log = logging.getLogger("quantwire")

_OWNER_AND_GROUP = 0o660
BACKLOG = 2048


def _on_tcp(host: str, port: int) -> list[socket.socket]:
    """A name such as localhost may stand for an address of a family that this machine has turned off."""
    listeners = []
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    for family, address in dict.fromkeys((family, address) for family, _, _, _, address in found):
        try:
            listeners.append(socket.create_server(address, family=family, backlog=BACKLOG))
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    if not listeners:
        raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
    return listeners


def _on_path(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # A killed server left it.
                path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(_OWNER_AND_GROUP)  # Nobody can connect until it listens.
    listener.listen(BACKLOG)
    return listener


def announce(settings: Settings, listeners: list[socket.socket]) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info(
        "listening on %s://%s:%d", "https" if settings.ssl_certfile else "http", host, listeners[0].getsockname()[1]
    )
    if settings.uds:
        log.info("listening on unix://%s", settings.uds.absolute())


@contextmanager
def listening(settings: Settings) -> Iterator[list[socket.socket]]:
    place, path = f"{settings.host} port {settings.port}", settings.uds
    try:
        listeners = _on_tcp(settings.host, settings.port)
        if path:
            place = str(path)
            listeners.append(_on_path(path))
    except OSError as error:
        raise StartError(f"cannot listen on {place}: {error.strerror or error}") from None
    ours = path and path.stat()
    try:
        yield listeners
    finally:
        with suppress(OSError):
            # While this server drained, its successor may have taken the path.
            if path and ours and (path.stat().st_ino, path.stat().st_ctime_ns) == (ours.st_ino, ours.st_ctime_ns):
                path.unlink()
