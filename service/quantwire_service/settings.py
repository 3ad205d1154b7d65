"""The server's settings: each is a flag and a `QUANTWIRE_*` variable."""

import ipaddress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import ByteSize, Field, SecretStr, TypeAdapter, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from quantwire_kernels import container
from quantwire_kernels.backends.choose import DEVICE_PATTERN
from quantwire_protocol.errors import StartError

_IDLE_BYTES = 512 << 20


def default_budget() -> ByteSize:
    """4 GiB, unless half of what the container leaves an idle server is less."""
    return ByteSize(max(min(4 << 30, (container.memory_bytes() - _IDLE_BYTES) // 2), 64 << 20))


class Settings(BaseSettings):
    """Serves quantization ops over HTTP from one device. Each flag is also a QUANTWIRE_* variable."""

    model_config = SettingsConfigDict(
        env_prefix="QUANTWIRE_",
        env_ignore_empty=True,
        cli_prog_name="quantwire-server",
        cli_kebab_case=True,
        cli_implicit_flags="toggle",
        cli_hide_none_type=True,
        frozen=True,
    )

    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on")
    uds: Path | None = Field(None, description="a Unix socket to listen on too, for its owner's user and group")
    workers: int = Field(1, ge=1, le=1024, description="processes behind the one port")
    shared_memory: bool = Field(False, description="let callers on this host pass tensors through /dev/shm")
    device: str = Field("auto", pattern=DEVICE_PATTERN, description="auto, cpu, cuda or cuda:N")
    pipelines: Path | None = Field(None, description="YAML file of named pipelines")
    api_key: Annotated[list[SecretStr], NoDecode] = Field(
        [], description="key that callers must send; repeat it, or separate with commas, to rotate"
    )
    api_key_file: Path | None = Field(None, description="a NAME KEY pair on each line; NAME shows in logs and metrics")
    ssl_certfile: Path | None = Field(None, description="PEM certificate chain, to serve HTTPS")
    ssl_keyfile: Path | None = Field(None, description="its PEM key, unless the same file holds that")
    ssl_keyfile_password: SecretStr | None = Field(None, description="if the key is encrypted")
    no_auth: bool = Field(False, description="serve a non-loopback address without a key")
    max_body_bytes: ByteSize = Field(ByteSize(512 << 20), gt=0, description="largest request body, such as 64MiB")
    max_inflight_bytes: ByteSize = Field(
        default_factory=default_budget, gt=0, description="memory for all calls together"
    )
    stall_timeout: float = Field(30, gt=0, description="seconds until a stalled upload or reader is cut off")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="debug logs every call")
    check: bool = Field(False, description="compare every op with the reference, print GB/s, and exit")

    @field_validator("api_key", mode="before")
    @classmethod
    def _split_keys(cls, keys: Any) -> list[str]:
        if isinstance(keys, str):  # Flags arrive as a JSON list, and the variable as it was typed.
            keys = TypeAdapter(list[str]).validate_json(keys) if keys.startswith('["') else keys.split(",")
        stripped = [key.strip() for key in ([""] if keys is None else keys)]  # The flag parser reads "null" as None.
        if not all(stripped):
            raise ValueError("a key is empty")
        return stripped

    @property
    def is_private(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @model_validator(mode="after")
    def _refuse_conflicts_and_an_open_door(self) -> Self:
        if self.shared_memory and self.workers > 1:
            raise ValueError("--shared-memory conflicts with --workers, since a region belongs to one process")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        if (self.api_key or self.api_key_file) and self.no_auth:
            raise ValueError(f"--api-key{'' if self.api_key else '-file'} conflicts with --no-auth; give one of them")
        if not (self.api_key or self.api_key_file or self.no_auth or self.check or self.is_private):
            raise ValueError(
                f"other machines can reach this server (--host {self.host}); set --api-key (or QUANTWIRE_API_KEY), "
                "--api-key-file, or --no-auth to serve everyone"
            )
        return self


S = TypeVar("S", bound=Settings)


def read_settings(flags: list[str], kind: type[S]) -> S:
    try:
        return kind(_cli_parse_args=flags)  # type: ignore[call-arg]
    except ValidationError as failure:
        # Pydantic's own text quotes the input, which may be a key.
        problems = [
            "".join(f"--{name}: ".replace("_", "-") for name in error["loc"][:1])
            + error["msg"].removeprefix("Value error, ")
            for error in failure.errors()
        ]
        raise StartError("; ".join(problems)) from None
