"""API keys."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping

from pydantic import SecretStr

from quantwire_protocol.errors import AuthError

PUBLIC_PATHS = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/openapi.json", "/docs"}


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class Keys:
    def __init__(self, keys: Iterable[SecretStr]) -> None:
        # Digests, so that the time taken shows nothing of a key's length either.
        self._digests = [_digest(key.get_secret_value().encode()) for key in keys]

    def authorize(self, headers: Mapping[bytes, bytes]) -> bytes:
        """Returns what tells this caller from those with other keys."""
        if not self._digests:
            return b""
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        digest = _digest(key.strip())
        if not sum(hmac.compare_digest(digest, known) for known in self._digests) or scheme.lower() != b"bearer":
            raise AuthError("the API key is missing or wrong; send it as Authorization: Bearer KEY")
        return digest
