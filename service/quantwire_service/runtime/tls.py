"""The server's certificate, which can be replaced while it listens."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pydantic import SecretBytes

from quantwire_protocol.errors import StartError
from quantwire_service.settings import Settings


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """OpenSSL reads only files, and a key must not reach a disk."""
    with open(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(content)
        yield f"/proc/self/fd/{file.fileno()}"


class Pem(NamedTuple):
    """The files' contents, so that a worker that starts later serves what its fellows do."""

    chain: SecretBytes
    key: SecretBytes
    password: SecretBytes

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with _as_file(self.chain.get_secret_value()) as chain, _as_file(self.key.get_secret_value()) as key:
            context.load_cert_chain(chain, key, self.password.get_secret_value())
        return context


def read_certificate(settings: Settings) -> Pem | None:
    if not (chain := settings.ssl_certfile):
        return None
    # Given no password, OpenSSL would ask for one on the terminal.
    password = settings.ssl_keyfile_password.get_secret_value() if settings.ssl_keyfile_password else "none"
    try:
        key = settings.ssl_keyfile or chain
        pem = Pem(SecretBytes(chain.read_bytes()), SecretBytes(key.read_bytes()), SecretBytes(password.encode()))
        pem.context()
    except ssl.SSLError as error:
        cause = f"expected a PEM chain and its own key, with --ssl-keyfile-password if that has one ({error})"
    except OSError as error:
        cause = str(error.strerror)
    else:
        return pem
    files = " and ".join(str(path) for path in (settings.ssl_certfile, settings.ssl_keyfile) if path)
    raise StartError(f"cannot serve TLS with {files}: {cause}")


class Certificate:
    def __init__(self, first: ssl.SSLContext) -> None:
        self.listening = self.latest = first
        first.sni_callback = self._use_latest

    def _use_latest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        """OpenSSL calls it in every handshake, with a server name or without."""
        connection.context = self.latest
