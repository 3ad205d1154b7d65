"""The `quantwire-server` command. It is installed with the bare SDK too, so it imports the server late."""

import sys
from importlib.util import find_spec

_NEEDS = (
    "fastapi",
    "httptools",
    "numba",
    "prometheus_client",
    "pydantic_settings",
    "torch",
    "uvicorn",
    "uvloop",
    "yaml",
)


def main() -> None:
    if missing := [name for name in _NEEDS if find_spec(name) is None]:
        sys.exit(
            f"quantwire-server needs the extra quantwire[server] ({', '.join(missing)} not found); "
            "in a clone, install it with: pip install '.[server]'"
        )
    from quantwire_service.settings import StartError, read_settings

    try:
        settings = read_settings(sys.argv[1:])
        from quantwire_service.server import run

        sys.exit(run(settings))
    except StartError as error:
        sys.exit(f"quantwire-server: {error}")


if __name__ == "__main__":
    main()
