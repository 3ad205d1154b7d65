"""What `quantwire-server` does with its settings. It looks for mistakes before it imports what is slow."""

from quantwire_kernels.backends.choose import choose_device
from quantwire_service.commands.listeners import announce, listening
from quantwire_service.commands.process import configure_process, end_process
from quantwire_service.commands.reloading import HangUps
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.settings import Settings


def run(settings: Settings) -> int:
    """Returns the exit status, unless it ends the process itself."""
    configure_process(settings)
    hang_ups, configuration = HangUps(), Configuration.read(settings)
    if settings.check:
        from quantwire_service.commands.check import check

        return check(settings.device, configuration.pipelines)
    with listening(settings) as sockets:
        if settings.device != "auto":
            choose_device(settings.device)  # So that a missing card is reported once, whatever the workers.
        announce(settings, sockets)
        if settings.workers > 1:
            from quantwire_service.commands.workers import supervise

            return supervise(settings, configuration, sockets, hang_ups)
        from quantwire_service.commands.serve import Server
        from quantwire_service.runtime.service import Service

        server = Server(service := Service(settings, configuration))
        hang_ups.serve(settings, server.prepare, service.seat.board)
        del configuration  # A reload must be able to free its tensors.
        server.run(sockets)
    return end_process(1 if service.failure else 0)
