"""Page-locked host memory, which a GPU reads and writes without the CPU's help.

Torch has an allocator for it, but after a fatal CUDA error that one throws in a destructor, which aborts the process.
"""

import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch

from quantwire_protocol.tensor import Bytes

MAX_IDLE_BYTES = 512 << 20
_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable
_SIZES_PER_DOUBLING = 8


def _unpin(address: int, device: torch.device, _memory: mmap.mmap) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


class _Block:
    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        with torch.cuda.device(device):
            status = int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_EVERY_DEVICE))
        if status:
            raise MemoryError(f"cannot pin {size} bytes of host memory: CUDA error {status}")
        weakref.finalize(self, _unpin, address, device, self.memory).atexit = False


class PinnedPool:
    """Pinning is slow, so a block is used again once no array refers to it. Safe across threads."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: defaultdict[int, list[_Block]] = defaultdict(list)

    def take(self, size: int) -> Bytes:
        unit = max((1 << size.bit_length()) // (2 * _SIZES_PER_DOUBLING), mmap.PAGESIZE)
        capacity = max(size + -size % unit, unit)
        idle = self._idle[capacity]
        try:
            block = idle.pop()
        except IndexError:
            if sum(each * len(blocks) for each, blocks in list(self._idle.items())) > MAX_IDLE_BYTES:
                self.trim()
            block = _Block(capacity, self._device)
        lease = np.frombuffer(block.memory, np.uint8, size)  # Every view of it keeps it alive.
        weakref.finalize(lease, idle.append, block).atexit = False
        return lease

    def trim(self) -> None:
        for blocks in list(self._idle.values()):
            blocks.clear()
