"""Times other tiles beside the one that `choose_tile` picks: the tool for tuning it to a card.

python -m benchmarks.gpu_tiles OUT.json [--labels REGEX] [--widths 384 4096] [--dtypes bfloat16]
"""

import argparse
import json
import multiprocessing
import os
import re
from itertools import product
from pathlib import Path

import torch

from benchmarks.gpu_kernels import LABELS, OnDevice, sample, seconds
from quantwire_kernels.backends.gpu.backend import TritonBackend
from quantwire_kernels.backends.gpu.variant import Tile, choose_tile, describe
from quantwire_kernels.plan import BLOCK_REDUCTIONS, NORMS
from quantwire_kernels.planning.fusion import next_power_of_two
from quantwire_kernels.planning.planner import make_plan


def candidates(step):
    chosen, whole = choose_tile(step), next_power_of_two(step.block)
    reduces = any(each.kind in NORMS + BLOCK_REDUCTIONS for each in step.code)
    tiles = [chosen]
    for warps, per_thread in product((1, 2, 4, 8, 16, 32), (8, 16, 32, 64, 128)):
        elements = 32 * warps * per_thread
        if (
            reduces
            and step.block == step.width
            and not step.flat
            and elements == max(whole, min(elements, 8192)) <= 65536
        ):
            tiles.append(Tile(elements // whole, 1, whole, warps))
        if chosen.loops and warps >= 4 and per_thread <= 32:
            tiles.append(Tile(1, 1, elements, warps, loops=True))
        elif warps <= 8 and per_thread <= 64 and step.flat:
            tiles.append(Tile(1, 1, elements, warps))
        elif warps <= 4 and per_thread <= 64 and not chosen.loops and (step.block != step.width or not reduces):
            for span in (128, min(elements, 1024)):
                columns = min(whole, span)
                tiles.append(Tile(elements // span, span // columns if step.block != step.width else 1, columns, warps))
    return list(dict.fromkeys(tiles))


def start(lock):
    global backend, card
    backend, card = TritonBackend("cuda:0"), lock


def tune(case):
    call, rows = sample(*case, 256 << 20), []
    plan = make_plan(call.op, call.arguments, call.tensors, backend.operand_dtypes)
    options = [
        (index, tile, backend.starter(describe(step, backend.capability, tile)))
        for index, step in enumerate(plan.passes)
        for tile in (candidates(step) if step.source.length > 1 << 24 else [choose_tile(step)])
    ]
    with card:
        buffers = OnDevice(backend, call)
        copy = seconds(buffers.copy(), 3, 4)
        for index, tile, launch in options:
            time = seconds(lambda turn, launch=launch, spaces=buffers.spaces: launch(spaces[turn % 2]), 3, 4)
            rows.append({"case": case, "pass": index, "tile": tile, "share_of_copy": copy / time})
        del buffers
        torch.cuda.empty_cache()
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--labels", default="")
    parser.add_argument("--widths", type=int, nargs="+", default=[384, 4096])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"])
    options = parser.parse_args()
    cases = product([each for each in LABELS if re.search(options.labels, each)], options.dtypes, options.widths)
    context, rows = multiprocessing.get_context("spawn"), []
    with context.Pool(min(os.cpu_count(), 15), start, (context.Lock(),)) as pool:
        for found in pool.imap_unordered(tune, cases):
            best = max((row for row in found if row["pass"] == 0), key=lambda row: row["share_of_copy"])
            print(*best["case"], *(f"{tuple(row['tile'])[:4]} {row['share_of_copy']:.0%}" for row in (found[0], best)))
            rows += found
            options.out.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
