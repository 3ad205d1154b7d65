"""Gives CPU torch a `torch.cuda` that works on the simulated card."""

import ctypes
from types import SimpleNamespace

import torch

from tests.card import streams, tensors
from tests.card.panel import panel

CUDA_VERSION = 13000
"""As in PyPI's torch."""
_ILLEGAL_ADDRESS = 700


class _OnDevice:
    """`torch.cuda.device` and `torch.cuda.stream`. Either gives the thread a context, as CUDA's runtime does."""

    driver = None

    def __init__(self, target):
        self._stream = target if isinstance(target, streams.Stream) else None

    def __enter__(self):
        self.driver.cuCtxSetCurrent(ctypes.c_void_p(1))
        self._before = streams.current.stream
        streams.current.stream = self._stream or self._before

    def __exit__(self, *_):
        streams.current.stream = self._before


def _pin(address, size, flags):
    if panel.is_dead:
        return _ILLEGAL_ADDRESS
    tensors.pinned[address] = size
    panel.pinned_bytes += size
    return 0


def _unpin(address):
    panel.pinned_bytes -= tensors.pinned.pop(address)
    return _ILLEGAL_ADDRESS if panel.is_dead else 0


def _synchronize(device=None):
    for stream in list(streams.by_handle.values()):
        stream.synchronize()


def install(capability, driver_version):
    _OnDevice.driver = ctypes.CDLL("libcuda.so.1")
    is_usable = driver_version // 1000 >= CUDA_VERSION // 1000
    replacements = {
        "is_available": lambda: is_usable,
        "is_initialized": lambda: is_usable,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_capability": lambda device=None: divmod(capability, 10),
        "get_device_name": lambda device=None: f"simulated sm_{capability}",
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        "mem_get_info": lambda device=None: (1 << 30, 1 << 30),
        "device": _OnDevice,
        "stream": _OnDevice,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "current_stream": lambda device=None: streams.current.stream,
        "synchronize": _synchronize,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=_pin, cudaHostUnregister=_unpin),
    }
    vars(torch.cuda).update(replacements)
    torch.version.cuda = f"{CUDA_VERSION // 1000}.0"
    torch._C._cuda_getCurrentRawStream = lambda device: streams.current.stream.cuda_stream
    for name in ("arange", "empty", "full", "ones", "randint", "randn", "tensor", "zeros"):
        setattr(torch, name, tensors.creating(getattr(torch, name)))
    torch.Tensor.to = tensors.to
    torch.Tensor.cuda = lambda tensor: tensor.to(tensors.DEVICE)
    torch.Tensor.is_pinned = tensors.is_pinned
