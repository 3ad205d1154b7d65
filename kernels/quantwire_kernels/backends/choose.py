"""Chooses a device and its back end. Torch, Triton and Numba each take long to import, so only what is used is."""

import ctypes
import re
from typing import NamedTuple

from quantwire_kernels.backends.base import Backend
from quantwire_protocol.errors import StartError, show

DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"
_LEAST_DRIVERS = {12: 525, 13: 580}
"""For each major version of CUDA."""


class Device(NamedTuple):
    name: str
    passed_over: str | None = None
    """Why `auto` did not take the GPU that this machine has."""


def _driver_cuda_version() -> int | None:
    """Such as 12040 for 12.4. None without NVIDIA's driver or a card."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, cards = ctypes.c_int(), ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(cards))
    return None if failed or driver.cuDriverGetVersion(ctypes.byref(version)) or not cards.value else version.value


def _obstacle(index: int, driver_version: int) -> str | None:
    import torch

    build = f"torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{build} is built without CUDA; install a CUDA build"
    needed, offered = int(torch.version.cuda.partition(".")[0]), driver_version // 1000
    if offered < needed:
        return (
            f"{build} is built for CUDA {needed}, which needs NVIDIA driver {_LEAST_DRIVERS.get(needed, '580')} or "
            f"later, and this driver offers CUDA {offered}; upgrade it, or install a torch built for CUDA {offered}"
        )
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        return f"{build} sees {torch.cuda.device_count()} usable devices; check the container's GPU access"
    major, minor = torch.cuda.get_device_capability(index)
    least = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * major + minor < least:
        return (
            f"{torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and {build} needs "
            f"{least / 10} or more; install a torch built for an earlier CUDA"
        )
    return None


def choose_device(wanted: str) -> Device:
    if not re.fullmatch(DEVICE_PATTERN, wanted):
        raise StartError(f"the device is {show(wanted)}; expected auto, cpu, cuda or cuda:N")
    if wanted == "cpu":
        return Device("cpu")
    index, version = int(wanted.partition(":")[2] or 0), _driver_cuda_version()
    obstacle = _obstacle(index, version) if version else "no NVIDIA driver shows a card; check the GPU access"
    if obstacle is None:
        return Device(f"cuda:{index}")
    if wanted == "auto":
        return Device("cpu", obstacle if version else None)
    raise StartError(f"the device {wanted} needs CUDA device {index}, but {obstacle}, or use the device cpu")


def tuned_backend(device: str) -> Backend:
    if device == "cpu":
        from quantwire_kernels.backends.cpu.backend import CpuBackend

        return CpuBackend()
    from quantwire_kernels.backends.gpu.backend import TritonBackend

    return TritonBackend(device)


def reference_backend(device: str) -> Backend:
    from quantwire_kernels.backends.torch_device import ReferenceBackend

    return ReferenceBackend(device)
