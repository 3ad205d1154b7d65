"""API keys, and who calls with each."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from quantwire_protocol.errors import AuthError, StartError
from quantwire_service.settings import Settings

MAX_NAME_LENGTH = 64
_PAIR = re.compile(rf"([\w.@-]{{1,{MAX_NAME_LENGTH}}})\s+((?!#)[!-~]+)(?:\s+#.*)?", re.ASCII)


class Caller(NamedTuple):
    name: str = ""
    """Empty unless the key file gives one."""
    digest: bytes = b""
    """What tells it from callers with other keys."""


ANYONE = Caller()


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _named(path: Path) -> Iterator[tuple[int, Caller]]:
    """With their line numbers. No message quotes a line, since any part of one may be a key."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise StartError(f"cannot read the key file {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    for number, line in enumerate(map(str.strip, lines), 1):
        if pair := _PAIR.fullmatch(line):
            yield number, Caller(pair[1], _digest(pair[2].encode()))
        elif line and not line.startswith("#"):
            raise StartError(
                f"line {number} of {path} is not NAME KEY; a name has up to {MAX_NAME_LENGTH} letters, digits, "
                "'_', '-', '.' and '@', and a key is ASCII without spaces or a leading '#'"
            )


class Keys:
    """They are looked up by digest, so the time taken shows nothing of a key."""

    def __init__(self, settings: Settings) -> None:
        self._callers: dict[bytes, Caller] = {}
        if path := settings.api_key_file:
            for number, caller in _named(path):
                if self._callers.setdefault(caller.digest, caller) != caller:
                    raise StartError(f"line {number} of {path} has the key of an earlier line, under another name")
        for key in settings.api_key:
            self._callers.setdefault(digest := _digest(key.get_secret_value().encode()), Caller("", digest))
        if path and not self._callers:  # As one that is being rewritten may be. It must not open the server to all.
            raise StartError(f"the key file {path} holds no key")

    def __len__(self) -> int:
        return len(self._callers)

    def find(self, authorization: bytes) -> Caller | None:
        """From the header of that name."""
        if not self._callers:
            return ANYONE
        scheme, _, key = authorization.partition(b" ")
        return self._callers.get(_digest(key.strip())) if scheme.lower() == b"bearer" else None


def unauthorized() -> AuthError:
    return AuthError("the API key is missing or wrong; send it as Authorization: Bearer KEY")
