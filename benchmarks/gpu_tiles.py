"""Times other tiles beside the one that `choose_tiling` picks: the tool for tuning it to a card.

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
from quantwire_kernels.backends.gpu.backend import TritonBackend, TritonKernel
from quantwire_kernels.backends.gpu.variant import Tiling, choose_tiling, specialise
from quantwire_kernels.plan import BLOCK_REDUCTIONS, NORMS, next_power_of_two
from quantwire_kernels.planning.planner import make_plan


def candidates(pass_):
    chosen, whole = choose_tiling(pass_), next_power_of_two(pass_.block)
    reduces = pass_.primitives & (NORMS | BLOCK_REDUCTIONS)
    tiles = [chosen]
    for warps, per_thread in product((1, 2, 4, 8, 16, 32), (8, 16, 32, 64, 128)):
        elements = 32 * warps * per_thread
        if (
            reduces
            and pass_.block == pass_.width
            and not pass_.flat
            and elements == max(whole, min(elements, 8192)) <= 65536
        ):
            tiles.append(Tiling(elements // whole, 1, whole, warps))
        if chosen.loops and warps >= 4 and per_thread <= 32:
            tiles.append(Tiling(1, 1, elements, warps, loops=True))
        elif warps <= 8 and per_thread <= 64 and pass_.flat:
            tiles.append(Tiling(1, 1, elements, warps))
        elif warps <= 4 and per_thread <= 64 and not chosen.loops and (pass_.block != pass_.width or not reduces):
            for span in (128, min(elements, 1024)):
                columns = min(whole, span)
                tiles.append(
                    Tiling(elements // span, span // columns if pass_.block != pass_.width else 1, columns, warps)
                )
    return list(dict.fromkeys(tiles))


def start(lock):
    global backend, card
    backend, card = TritonBackend("cuda:0"), lock


def tune(case):
    call, rows = sample(*case, 256 << 20), []
    plan = make_plan(call)
    options = [
        (index, tile, TritonKernel(specialise(pass_, backend.capability, tile), backend))
        for index, pass_ in enumerate(plan.passes)
        for tile in (candidates(pass_) if pass_.source.length > 1 << 24 else [choose_tiling(pass_)])
    ]
    for *_, kernel in options:
        kernel.compile()
    with card:
        buffers = OnDevice(backend, call)
        copy = seconds(buffers.copy(), 3, 4)
        for index, tile, kernel in options:
            time = seconds(buffers.ours({index: kernel}), 3, 4)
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
