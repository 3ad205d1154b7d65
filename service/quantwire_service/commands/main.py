"""The server commands. They are installed with the bare SDK too, so they import the server late."""

import signal
import sys
from importlib.util import find_spec

_NEEDS = (
    "fastapi",
    "fastapi_swagger",
    "httptools",
    "numba",
    "prometheus_client",
    "pydantic_settings",
    "torch",
    "uvicorn",
    "uvloop",
    "ruamel",
)


def _require(extra: str, modules: tuple[str, ...]) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        sys.exit(
            f"this command needs the extra quantwire[{extra}] ({', '.join(missing)} not found); "
            f"in a clone, install it with: pip install '.[{extra}]'"
        )


def main() -> None:
    _require("server", _NEEDS)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
    from quantwire_protocol.errors import StartError
    from quantwire_service.settings import Settings, read_settings

    try:
        settings = read_settings(sys.argv[1:], Settings)
        from quantwire_service.commands.run import run

        sys.exit(run(settings))
    except StartError as error:
        sys.exit(f"quantwire-server: {error}")


def main_ray() -> None:
    _require("ray", (*_NEEDS, "ray"))
    from quantwire_protocol.errors import StartError
    from quantwire_service.commands.ray import RaySettings, deploy
    from quantwire_service.settings import read_settings

    try:
        deploy(read_settings(sys.argv[1:], RaySettings))
    except StartError as error:
        sys.exit(f"quantwire-ray: {error}")


if __name__ == "__main__":
    main()
