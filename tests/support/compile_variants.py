"""Compiles every variant that warm-up builds, for one compute capability, and prints facts about each as JSON.

It is a program of its own because the tests' process has Triton in its interpreter.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import triton

from quantwire_kernels.backends.gpu.backend import compile_kernel
from quantwire_kernels.backends.gpu.variant import specialise
from quantwire_kernels.engine.sample_calls import sample_calls
from quantwire_kernels.engine.warmup import warm_calls
from quantwire_kernels.planning.planner import make_plan
from quantwire_protocol.dtypes import BITS


def launches(calls, capability):
    for label, call in calls:
        for pass_ in make_plan(call).passes:
            if pass_.work == "float32":
                yield f"{label} on {call.tensors['x'].spec}", specialise(pass_, capability)


def facts(label, launch):
    kernel = compile_kernel(launch)
    ptx, ir = kernel.asm["ptx"], kernel.asm["ttir"]
    cubin = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    source, sink = (BITS[buffer.dtype] for buffer in launch.buffers[:2])
    constants = set(re.findall(r"(%\S+) = arith\.constant", ir))
    widest = "ld" if source >= sink else "st"
    return {
        "label": label,
        "aligned": launch.variant.align == 16,
        "gathers": launch.variant.gathers,
        "wide_access": bool(re.search(rf"{widest}\.global\S*\.(v4\.b32|v2\.b64)", ptx)),
        "spilled_bytes": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "approximations": re.findall(r"\b(?:div|rcp|sqrt|rsqrt)\.(?:approx|full)", ptx),
        # A tile's last axis is its columns, so a shape that ends in 1 has a value for each row or block.
        "divisions_by_element": re.findall(r"arith\.(?:div|rem)[su]i .*tensor<\d+x\d+x(?!1x)\d+xi\d+>", ir),
        "offset_types": sorted(set(re.findall(r"tt\.addptr %\S+, %\S+ : .*, tensor<\S*(i32|i64)> loc", ir))),
        "narrow_products": sorted(set(re.findall(r"arith\.muli %\S+, (%\S+) : \S*i32", ir)) - constants),
    }


if __name__ == "__main__":
    # Also the kernels that loop, and those for odd widths, which warm-up leaves to a first call.
    calls = [*warm_calls(), *sample_calls(3, 20_001, "float32").items(), *sample_calls(3, 7, "bfloat16").items()]
    distinct = {launch.variant: (label, launch) for label, launch in launches(calls, int(sys.argv[1]))}
    with ThreadPoolExecutor(2) as pool:
        print(json.dumps(list(pool.map(lambda pair: facts(*pair), distinct.values()))))
