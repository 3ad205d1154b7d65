"""What `quantwire-server` does with its settings."""

from quantwire_kernels.backends.choose import choose_device
from quantwire_service.commands.check import check
from quantwire_service.commands.listeners import listening
from quantwire_service.commands.serve import Server, configure_process, end_process
from quantwire_service.commands.workers import supervise
from quantwire_service.runtime.service import Service
from quantwire_service.settings import Settings


def run(settings: Settings) -> int:
    """Returns the exit status, unless it ends the process itself."""
    configure_process(settings)
    if settings.workers > 1 and not settings.check:
        if settings.device != "auto":
            choose_device(settings.device)  # So that a missing card is reported once.
        with listening(settings) as sockets:
            return supervise(settings, sockets)
    service = Service(settings)
    if settings.check:
        return check(service.device, service.pipelines)
    with listening(settings) as sockets:
        Server(service).run(sockets)
    return end_process(1 if service.failure else 0)
