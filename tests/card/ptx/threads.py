"""The registers and memory of several thread blocks. A register is an array with a value for each thread."""

import ml_dtypes
import numpy as np

WARP = 32
TYPES = {
    **{
        f"{kind}{8 * size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size}") for kind in "bus" for size in (1, 2, 4, 8)
    },
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
PAIRS = {f"{kind}x2": kind for kind in ("f16", "bf16", "f32", "s16", "u16")}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_UNSET = 0xDEADBEEFDEADBEEF
_SHARED_ALIGNMENT = 16


class CardFaultError(Exception):
    """What would stop a real card, or corrupt its memory."""


def bits_of(values):
    return values if values.dtype.kind in "iub" else values.view(UNSIGNED[values.itemsize])


def with_canonical_nan(values):
    """Arithmetic gives one NaN, whatever went in."""
    bits = bits_of(values)
    return bits if bits is values else np.where(values != values, bits.dtype.type(np.iinfo(bits.dtype).max >> 1), bits)


class Threads:
    def __init__(self, blocks, threads_per_block, arguments, shared_bytes, allocations):
        self.count = len(blocks) * threads_per_block
        self.arguments = arguments
        self.active = None
        """The threads that run the present instruction, or None for all."""
        self.index = np.arange(self.count)
        self.lane = self.index % WARP
        self._allocations = {memory.ctypes.data: memory for memory in allocations}
        self._shared_bytes = shared_bytes
        pitch = shared_bytes + -shared_bytes % _SHARED_ALIGNMENT
        self._shared = np.full(len(blocks) * pitch, 0xCD, np.uint8)
        self._shared_start = self.index // threads_per_block * pitch
        self._registers = {
            "%tid.x": self.index % threads_per_block,
            "%laneid": self.lane,
            "%ctaid.x": np.repeat(blocks, threads_per_block),
            "global_smem": np.zeros(self.count, np.uint32),
        }

    def read(self, operand, kind):
        values, dtype = self._registers.get(operand), TYPES[kind]
        if values is None:
            if operand[0] == "!":
                return ~self.read(operand[1:], kind)
            values = self._registers[operand] = np.full(self.count, _constant(operand), np.uint64)
        if kind == "pred":
            return values if values.dtype == dtype else (values & 1).astype(bool)
        return (values if values.itemsize == dtype.itemsize else values.astype(UNSIGNED[dtype.itemsize])).view(dtype)

    def write(self, register, values):
        values = bits_of(values)
        before = self._registers.get(register)
        if self.active is not None and before is not None:
            if before.dtype != values.dtype:
                before, values = before.astype(np.uint64), values.astype(np.uint64)
            values = np.where(self.active, values, before)
        self._registers[register] = values

    def unpack(self, register, kind, count=2):
        """The parts of a register, lowest first."""
        whole = self.read(register, f"b{8 * count * TYPES[kind].itemsize}")
        return list(np.ascontiguousarray(whole).view(TYPES[kind]).reshape(-1, count).T)

    def pack(self, register, parts):
        joined = np.stack([bits_of(part) for part in parts], axis=1)
        self.write(register, joined.view(UNSIGNED[len(parts) * parts[0].itemsize]).ravel())

    def address(self, operand):
        base, _, offset = operand[1:-1].replace(" ", "").partition("+")
        return self.read(base, "s64") + int(offset or 0)

    def load(self, space, addresses, size):
        """`size` bytes for each thread."""
        cells, where = self._locate(space, addresses, size)
        if self.active is None:
            return cells[where]
        loaded = np.zeros(self.count, cells.dtype)
        loaded[self.active] = cells[where]
        return loaded

    def store(self, space, addresses, values):
        """`values` has a row for each thread."""
        cells, where = self._locate(space, addresses, values[0].nbytes)
        values = values.view(cells.dtype).ravel()
        cells[where] = values if self.active is None else values[self.active]

    def _locate(self, space, addresses, size):
        """The memory as cells of `size` bytes, and each active thread's cell."""
        chosen = slice(None) if self.active is None else self.active
        addresses = addresses[chosen]
        if (addresses & (size - 1)).any():
            raise CardFaultError("misaligned address")
        if space == "shared":
            addresses = addresses & 0xFFFFFFFF
            if addresses.max() + size > self._shared_bytes:
                raise CardFaultError("shared memory out of range")
            memory, offsets = self._shared, addresses + self._shared_start[chosen]
        else:
            first = addresses.min()
            start = max((start for start in self._allocations if start <= first), default=None)
            if start is None or addresses.max() + size > start + len(self._allocations[start]):
                raise CardFaultError("global access outside the allocation")
            memory, offsets = self._allocations[start], addresses - start
        return memory[: len(memory) // size * size].view(f"V{size}"), offsets // size


def _constant(operand):
    if operand[:2].lower() in ("0f", "0d"):
        return int(operand[2:], 16)
    return int(operand.rstrip("U"), 0) % 2**64 if operand[0] in "-0123456789" else _UNSET
