"""The server's certificate, which can be replaced while it listens."""

import ssl

from quantwire_protocol.errors import StartError
from quantwire_service.settings import Settings


def read_certificate(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    import uvicorn

    # Given no password, OpenSSL would ask for one on the terminal.
    password = settings.ssl_keyfile_password.get_secret_value() if settings.ssl_keyfile_password else "none"
    try:
        return uvicorn.config.create_ssl_context(
            settings.ssl_certfile, settings.ssl_keyfile, password, ssl.PROTOCOL_TLS_SERVER, ssl.CERT_NONE, None, None
        )
    except ssl.SSLError as error:
        cause = f"expected a PEM chain and its own key, with --ssl-keyfile-password if that has one ({error})"
    except OSError as error:
        cause = str(error.strerror)
    files = " and ".join(str(path) for path in (settings.ssl_certfile, settings.ssl_keyfile) if path)
    raise StartError(f"cannot serve TLS with {files}: {cause}")


class Certificate:
    def __init__(self, first: ssl.SSLContext) -> None:
        self.listening = self.latest = first
        first.sni_callback = self._use_latest

    def _use_latest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        """OpenSSL calls it in every handshake, with a server name or without."""
        connection.context = self.latest
