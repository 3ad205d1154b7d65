"""A simulated NVIDIA card, which needs only gcc and CPU torch. The product runs on it unchanged.

    driver.py, libcuda.c   what Triton's own loader and launcher call
    ptx/                   executes the PTX that each cubin was made from, checking every access
    streams.py             runs queued work only when something waits for it, so a missing wait shows
    tensors.py, runtime.py card tensors and `torch.cuda`
    panel.py               counts and switches, which a test shares with a server's process

It cannot show a fault in ptxas or the hardware, a race between warps, memory that is freed while another
stream uses it, or any timing.

SIMULATED_CARD names the compute capability, such as 90, and SIMULATED_DRIVER the driver's CUDA version.
"""

import os

CAPABILITY = int(os.getenv("SIMULATED_CARD") or 0)


def install():
    """Call this before anything imports Triton."""
    from tests.card import driver, runtime

    driver_version = int(os.getenv("SIMULATED_DRIVER") or runtime.CUDA_VERSION)
    driver.install(CAPABILITY, driver_version)
    runtime.install(CAPABILITY, driver_version)
