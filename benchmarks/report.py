"""Writes the saved results into the docs: each table between its markers, and the chart."""

import json
import re
from math import prod
from statistics import median

import matplotlib.pyplot as plt

from benchmarks.timing import RESULTS
from quantwire_protocol.dtypes import byte_size

ROOT = RESULTS.parents[1]
SERVERS = {
    "quantwire": "Quantwire",
    "workers": "Quantwire, `--workers 2`",
    "triton": "NVIDIA Triton server",
    "mosec": "mosec",
    "fastapi": "Plain FastAPI",
    "echo": "Socket echo (the limit)",
}
INTERFACES = {
    "base64": "SDK, base64",
    "arrow": "SDK, `table`",
    "v2": "`/v2` binary, `http.client`",
    "tritonclient": "`/v2`, `tritonclient`",
}
ON_ONE_HOST = {
    "quantwire in place": "Shared memory, already there: the SDK",
    "unix in place": "The same, by a Unix socket",
    "tritonclient in place": "The same, `tritonclient` to Quantwire",
    "triton in place": "The same, `tritonclient` to Triton server",
    "quantwire copying": "Shared memory, from an ordinary array: the SDK",
    "unix copying": "The same, by a Unix socket",
    "tritonclient copying": "The same, `tritonclient` to Quantwire",
    "triton copying": "The same, `tritonclient` to Triton server",
    "tcp socket": "No shared memory: the SDK over TCP",
    "unix socket": "The same, by a Unix socket",
}
PEERS = ("eager", "compiled", "onnxruntime")


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def table(head, rows):
    lines = [head, ["---", *["---:"] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio):
    return f"{ratio:.1f}×" if ratio >= 2 else f"{ratio:.2f}×"


def ratio(row, peer, ours="quantwire"):
    """How many times as long the peer takes."""
    return row["seconds"][peer]["median"] / row["seconds"][ours]["median"]


def fastest_peer(row):
    return min(ratio(row, peer) for peer in PEERS if peer in row["seconds"])


def server_tables():
    results = load("servers")
    sizes = results["sizes"]
    names = [row["size"] for row in sizes]
    rates = [row["calls_per_second"] for row in sizes]
    latency = [
        [label, *(figure(row["seconds"][name]["median"] * 1e3) for row in sizes)]
        for name, label in SERVERS.items()
        if name != "workers"
    ]
    host = load("one_host")["sizes"]
    small = [
        row | {name: median(runs) for name, runs in row["calls_per_second"].items()} for row in results["small_calls"]
    ]

    def leads(*ours):
        """For small calls, the least of all the widths and numbers of callers."""
        first, *others = (
            [max(each[name] for name in ours) / each["triton"] for each in group]
            for group in ([rates[0], *small], rates[1:])
        )
        return [f"{times(each)} as many" for each in (min(first), *others[0])]

    def sooner(rows, peer, ours):
        return [f"{times(ratio(row, peer, ours))} better" for row in rows]

    def spread(runs):
        return f"{figure(median(runs))} ({figure(min(runs))} to {figure(max(runs))})"

    return {
        "headline": table(
            ["Against tuned NVIDIA Triton server, both by the same way in", *names],
            [
                [
                    "Latency by shared memory, data already there",
                    *sooner(host, "triton in place", "quantwire in place"),
                ],
                [
                    "Latency by shared memory, from ordinary arrays",
                    *sooner(host, "triton copying", "quantwire copying"),
                ],
                ["Latency over TCP", *sooner(sizes, "triton", "quantwire")],
                ["Calls a second over TCP, with the better of 1 and 2 workers", *leads("quantwire", "workers")],
                ["Calls a second over TCP, with 1 worker", *leads("quantwire")],
            ],
        ),
        "one host": table(
            ["Latency, ms", *names],
            [
                [label, *(figure(row["seconds"][name]["median"] * 1e3) for row in host)]
                for name, label in ON_ONE_HOST.items()
            ],
        ),
        "small calls": table(
            ["Width, connections", *(SERVERS[name] for name in small[0]["calls_per_second"])],
            [
                [f"{row['width']}, {row['connections']}", *map(spread, row["calls_per_second"].values())]
                for row in small
            ],
        ),
        "latency": table(["Latency, ms", *names], latency),
        "rates": table(
            ["Calls a second", *names],
            [[label, *(figure(each[name]) for each in rates)] for name, label in SERVERS.items()],
        ),
        "interfaces": table(
            ["Time beside the SDK's binary call", *names],
            [[label, *(times(ratio(row, f"quantwire {name}")) for row in sizes)] for name, label in INTERFACES.items()],
        ),
    }


def ways_in_table():
    rows = [
        [row["label"], row["beside"], figure(row["seconds"]["way"]["median"] * 1e3), times(ratio(row, "way", "plain"))]
        for row in load("ways_in")["rows"]
    ]
    return {"ways in": table(["Call", "Beside", "ms", "Takes"], rows)}


def embeddings_table():
    rows = [
        [
            row["label"],
            figure(row["seconds"]["quantwire"]["median"] * 1e3),
            *(times(ratio(row, peer)) if peer in row["seconds"] else "" for peer in ("faiss", "st")),
            f"{row['scratch_mib']:.0f}",
        ]
        for row in load("embeddings")["rows"]
    ]
    return {"embeddings": table(["Job", "ms", "FAISS takes", "sentence-transformers takes", "Scratch, MiB"], rows)}


def kernel_tables():
    results = load("kernels")
    tables = {}
    for dtype in ("float32", "bfloat16"):
        by_label = {}
        for row in results["rows"]:
            if row["dtype"] == dtype:
                by_label.setdefault(row["label"], []).append(row)
        rows = [
            [
                label,
                *(
                    f"{figure(each['seconds']['quantwire']['median'] * 1e6)} ({times(fastest_peer(each))})"
                    for each in sized
                ),
                f"{ratio(sized[-1], 'copy'):.0%}",
            ]
            for label, sized in by_label.items()
        ]
        tables[f"kernels {dtype}"] = table(
            [dtype, *(f"{each['shape'][0]} × 4096" for each in by_label["scale"]), "Of a copy"], rows
        )
    tuned = {row["label"]: row for row in results["rows"] if row["dtype"] == "float32"}
    tables["eager"] = table(
        ["float32 `[4096, 4096]`", "Eager", "`torch.compile`", "Eager, tuned malloc", "`torch.compile`, tuned malloc"],
        [
            [row["label"], *(times(ratio(each, peer)) for each in (row, tuned[row["label"]]) for peer in PEERS[:2])]
            for row in results["default_malloc"]
        ],
    )
    return tables


def sweep_tables():
    results = load("sweep")
    groups = {}
    for row in results["kernels"]:
        groups.setdefault(
            str(row["shape"]) if "copy" in row["seconds"] else "Other axes, blocks and dtypes", []
        ).append(row)
    groups["All with an x of 1 MiB or more"] = [
        row for row in results["kernels"] if byte_size(row["dtype"], prod(row["shape"])) >= 1 << 20
    ]
    rows = []
    for name, group in groups.items():
        worst = min(group, key=lambda row: ratio(row, "eager"))
        ratios = [ratio(row, "eager") for row in group]
        slowest = f"{times(min(ratios))}: {worst['label']}, {worst['dtype']}"
        rows.append([name, times(median(ratios)), f"{sum(each < 1 for each in ratios)} of {len(group)}", slowest])
    spreads = []
    for name in ("async", "base64", "arrow"):
        ratios = [ratio(row, name, "binary") for row in results["interfaces"] if name in row["seconds"]]
        spreads.append([name, times(median(ratios)), times(max(ratios))])
    return {
        "sweep": table(["Shape", "Median against eager", "Slower in", "Worst"], rows),
        "sweep interfaces": table(["Time beside the sync binary call", "Median", "Worst"], spreads),
    }


def load_tables():
    results, runs = load("soak"), load("files")["runs"]
    soak, mixed = results["soak"], results["small_beside_large"]
    rows = [
        ["Ready, with a filled kernel cache", f"{results['ready_seconds']:.1f} s"],
        ["Memory when idle", f"{soak['idle_mib']:.0f} MiB"],
        ["Soak: outcomes", ", ".join(f"{count:,} {name}" for name, count in soak["outcomes"].items())],
        [
            f"Soak: peak memory in each quarter, with a budget of {soak['budget_mib']:.0f} MiB",
            ", ".join(map(figure, soak["peak_mib_by_quarter"])) + " MiB",
        ],
        ["Soak: `/healthz` p99", f"{soak['healthz_p99_seconds'] * 1e3:.0f} ms"],
        ["A 512 MiB call, beside one a tenth its size", times(ratio(results, "512 MiB", "a tenth"))],
        [
            "A 16 KiB call among 16 MiB calls: median, p99",
            f"{figure(mixed['median'] * 1e3)} ms, {figure(mixed['p99'] * 1e3)} ms",
        ],
        [
            "Metrics, the request id and the log check",
            f"{results['bookkeeping_share']:.0%} of a 16 KiB call's server time",
        ],
        *(
            [
                f"{run['what']} of {run['mib']:,.0f} MiB: time, peak memory",
                f"{run['seconds']:.1f} s, {run['peak_mib']:.0f} MiB",
            ]
            for run in runs
        ),
    ]
    ray = load("ray")
    ways = {"proxy": "Default proxy", "haproxy": "HAProxy mode"}
    return {
        "load": table(["Measure", "Result"], rows),
        "ray": table(
            ["Latency, ms", *ray["proxy"]],
            [[label, *(figure(each["median"] * 1e3) for each in ray[way].values())] for way, label in ways.items()],
        ),
    }


def local_tables():
    results, card = load("local"), load("card")
    ways = {
        "quantwire": "NumPy arrays",
        "quantwire out": "The same, with `out=`",
        "quantwire torch": "Torch tensors",
        "torch": "torch's own `layer_norm`",
    }
    rows = [
        [label, *(figure(each["seconds"][way]["median"] * 1e6) for each in results["sizes"])]
        for way, label in ways.items()
    ]
    p90 = {name: figure(each * 1e3) for name, each in card["p90_seconds"].items()}
    return {
        "local": table(["Layer norm, µs", *(each["size"] for each in results["sizes"])], rows),
        "local apply": "`quantwire apply` on 1,000 rows of Parquet, with no server and a filled kernel cache, takes "
        f"{results['apply_seconds']['median']:.2f} s as a whole process.",
        "card": table(
            ["A 16 KiB layer norm, with free kernels and copies", "Result"],
            [
                ["Time beside the CPU back end", times(ratio(card, "card", "cpu"))],
                ["p90, alone and while other calls compile", f"{p90['quiet']} ms, {p90['beside_compiles']} ms"],
            ],
        ),
    }


def ways_table():
    """The rows that a user chooses among, from the tables further down."""
    ways = {
        "`Client.local`": ("local", "quantwire"),
        "Shared memory, with arrays from `empty`": ("one_host", "unix in place"),
        "Shared memory, with ordinary arrays": ("one_host", "unix copying"),
        "A Unix socket": ("one_host", "unix socket"),
        "TCP over loopback": ("one_host", "tcp socket"),
        "The same, with TLS": ("tls", "tls"),
    }
    sizes = [each["size"] for each in load("tls")["sizes"]]
    rows = [
        [label, *(f"{row['seconds'][way]['median'] * 1e3:.2g}" for row in load(name)["sizes"] if row["size"] in sizes)]
        for label, (name, way) in ways.items()
    ]
    return {"ways": table(["About, in ms", *sizes], rows)}


def tls_table():
    sizes = load("tls")["sizes"]
    ways = {"plain": "The SDK, without TLS", "tls": "The SDK, over TLS", "echo": "An `ssl` socket echo, with no work"}
    rows = [[label, *(figure(each["seconds"][way]["median"] * 1e3) for each in sizes)] for way, label in ways.items()]
    return {"tls": table(["Latency, ms", *(each["size"] for each in sizes)], rows)}


def checkpoint_tables():
    def timing(runs):
        ours, peer = runs["quantwire"], runs["peer"]
        return f"{ours['seconds']:.1f} ({times(peer['seconds'] / ours['seconds'])})"

    def peaks(row, who):
        return f"{max(row[way][who]['peak_mib'] for way in ('quantize', 'dequantize')):,.0f}"

    def judged(row, key, form):
        return f"{row['quantwire'][key]:{form}}" + (f" ({row['peer'][key]:{form}})" if "peer" in row else "")

    speeds = [
        [
            f"`{row['format']}`",
            timing(row["quantize"]),
            timing(row["dequantize"]),
            peaks(row, "quantwire"),
            peaks(row, "peer"),
        ]
        for row in load("checkpoints")["formats"]
    ]
    qualities = [
        [
            f"`{row['format']}`",
            judged(row, "megabytes", ".0f"),
            judged(row, "error", ".4g"),
            judged(row, "perplexity", ".2f"),
        ]
        for row in load("checkpoint_quality")["formats"]
    ]
    head = ["Format", "Quantize, s (the peer takes)", "Back to bfloat16, s (the peer takes)", "Peak MiB", "The peer's"]

    def leads(way):
        found = [
            row[way]["peer"]["seconds"] / row[way]["quantwire"]["seconds"] for row in load("checkpoints")["formats"]
        ]
        return f"{min(found):.1f} to {max(found):.1f} times as fast"

    return {
        "checkpoint headline": f"On a checkpoint of 2 GiB, `quantwire convert` quantizes {leads('quantize')} as "
        f"llm-compressor, and dequantizes {leads('dequantize')}.",
        "checkpoints": table(head, speeds),
        "checkpoint quality": table(["Format", "MB", "Error", "Perplexity"], qualities),
    }


def chart():
    sizes = load("servers")["sizes"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "quantwire", "font.size": 9})
    picture, panels = plt.subplots(1, len(sizes), figsize=(9, 2), sharey=True, layout="constrained")
    for panel, row in zip(panels, sizes, strict=True):
        rates = [row["calls_per_second"][name] for name in SERVERS]
        bars = panel.barh(
            [label.replace("`", "") for label in SERVERS.values()],
            rates,
            color=["#1f6feb", "#1f6feb", *["#8c959f"] * 3, "#d0d7de"],
        )
        panel.bar_label(bars, map(figure, rates), padding=3)
        panel.set(title=f"Calls a second, {row['size']}", xticks=[], xlim=(0, 1.25 * max(rates)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    picture.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None})


def main():
    tables = (
        server_tables()
        | ways_in_table()
        | embeddings_table()
        | kernel_tables()
        | sweep_tables()
        | load_tables()
        | local_tables()
        | checkpoint_tables()
        | tls_table()
        | ways_table()
    )
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        marked = r"(<!-- ([\w ]+) -->\n).*?(<!-- end -->)"
        page.write_text(
            re.sub(marked, lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", page.read_text(), flags=re.S)
        )
    chart()
    print(tables["headline"])


if __name__ == "__main__":
    main()
