"""The real server, with a short warm-up and little patience for its card."""

import os

from quantwire_kernels.engine import warmup
from quantwire_service.commands.main import main
from quantwire_service.runtime import service

if __name__ == "__main__":
    warmup.COMMON_WIDTHS = ()
    service.PROBE_SECONDS, service.HUNG_SECONDS = int(os.getenv("PROBE_SECONDS", "1")), 3
    main()
