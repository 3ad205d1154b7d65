"""How a pass is cut into tiles, and where things lie in each thread's workspace."""

from itertools import accumulate
from math import gcd
from typing import Any

from quantwire_kernels.backends.cpu.machine import LANES, SLOT
from quantwire_kernels.plan import BLOCK_REDUCTIONS, NORMS, Grid, Pass, Primitive

TILE = 2048
"""Elements worked on together: with its operands, a tile stays in the first-level cache."""
WIDEST_SHARED_ROW = TILE // 2
"""A wider row has a tile to itself."""
PIECE = 16384
"""The longest stretch for which operands are laid out at once."""
SPARE = 2 * TILE + 256
"""Room for a copy of a tile of short rows."""
STAGE_BYTES = 8 * LANES
_GATHERED_ROWS, _GATHERED_COLUMNS = 512, 32  # A transposed source has a cache line in use for each column.
_SUMMARY_COLUMNS = 768  # So that what is kept of them stays in the first-level cache.


def tile_shape(pass_: Pass, grid: Grid) -> tuple[int, int]:
    """Several whole rows, or part of one. A reduction's rows and blocks are never cut."""
    if Primitive.SUMMARIZE in pass_.primitives:
        return 1, min(grid.width, _SUMMARY_COLUMNS)
    if Primitive.GATHER in pass_.primitives:
        return min(grid.rows, _GATHERED_ROWS), min(grid.width, _GATHERED_COLUMNS)
    if Primitive.MERGE in pass_.primitives:
        return grid.rows, min(grid.width, grid.block * max(1, _SUMMARY_COLUMNS // grid.block))
    if grid.width <= WIDEST_SHARED_ROW and not (pass_.packs and grid.width % 8):
        is_elementwise = pass_.work == "float32" and not (pass_.primitives & (NORMS | BLOCK_REDUCTIONS) or pass_.bands)
        rows = (2 * TILE if is_elementwise else TILE) // grid.width
        # Tiles of whole vectors, or at least of whole cache lines, keep every store aligned.
        multiple = next(
            each for each in (LANES // gcd(grid.width, LANES), 16 // gcd(grid.width, 16), 1) if each <= rows
        )
        return min(rows - rows % multiple, grid.rows), grid.width
    if pass_.primitives & NORMS:
        return 1, grid.width
    if pass_.primitives & BLOCK_REDUCTIONS:
        return 1, min(grid.width, grid.block * max(1, 2 * TILE // grid.block))
    if pass_.work == "float64":
        return 1, min(grid.width, TILE)
    return 1, min(grid.width, PIECE // 2 if pass_.bands else PIECE)


def padded(elements: int) -> int:
    return elements + -elements % LANES + LANES


def workspace(head: dict[str, Any], held: int, gathered: int) -> dict[str, Any]:
    """Where each part of a thread's own memory starts, and how much there is."""
    sizes = {
        "staging": 3 * STAGE_BYTES,
        "stats": 2 * 4 * head["groups"],
        "spare": 4 * SPARE,
        "held": 4 * held,
        "operands": 4 * head["piece"] * head["buffers"],
        "gathered": 8 * gathered,
        "slots": SLOT.itemsize * head["records"],
        "laid_out": 8 * head["buffers"],
    }
    *starts, total = accumulate(sizes.values(), initial=0)
    return {f"{name}_at": start for name, start in zip(sizes, starts, strict=True)} | {"workspace_bytes": total}
