"""Shrinking [200000, 768] float32 in process, beside FAISS and sentence-transformers on the same cores."""

import tracemalloc

import faiss
import numpy as np
from sentence_transformers import quantize_embeddings

from benchmarks.timing import interleaved, save
from quantwire import Client, ops
from quantwire_kernels.engine.sample_calls import random_array

SHAPE, KEPT = (200_000, 768), 256


def jobs(qw, x):
    quantizer = faiss.ScalarQuantizer(x.shape[1], faiss.ScalarQuantizer.QT_8bit)

    def ours():
        return qw.quantize_range(x, *qw.stats(x)[:2], "uint8")

    def with_faiss():
        quantizer.train(x)
        return quantizer.compute_codes(x)

    def faiss_bits():
        bits = np.empty(x.size // 8, np.uint8)
        faiss.real_to_binary(x.size, faiss.swig_ptr(x), faiss.swig_ptr(bits))
        return bits

    def short_with_st():
        short = x[:, :KEPT] / np.linalg.norm(x[:, :KEPT], axis=1, keepdims=True)
        return quantize_embeddings(short, "uint8", ranges)

    ranges = np.repeat(np.float32([[-0.3], [0.3]]), KEPT, 1)
    steps = [
        ops.TruncateDim(size=KEPT),
        ops.L2Normalize(),
        ops.QuantizeRange(min=ranges[0], max=ranges[1], dtype="uint8"),
    ]
    assert np.array_equal(ours(), quantize_embeddings(x, "uint8")) and np.mean(ours() != with_faiss()) < 1e-3
    assert np.array_equal(np.unpackbits(qw.binarize(x)), np.unpackbits(faiss_bits(), bitorder="little"))
    assert np.mean(qw.chain(x, steps) != short_with_st()) < 1e-3
    return {
        "Ranges": {"quantwire": lambda: qw.stats(x)[0], "faiss": lambda: quantizer.train(x)},
        "Ranges, then 8-bit codes": {
            "quantwire": ours,
            "faiss": with_faiss,
            "st": lambda: quantize_embeddings(x, "uint8"),
        },
        "One bit": {
            "quantwire": lambda: qw.binarize(x),
            "faiss": faiss_bits,
            "st": lambda: quantize_embeddings(x, "ubinary"),
        },
        f"Truncate to {KEPT}, normalise, 8-bit codes": {"quantwire": lambda: qw.chain(x, steps), "st": short_with_st},
    }


def scratch_bytes(run):
    tracemalloc.start()
    result = run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak - result.nbytes


def main():
    rows = []
    for label, runs in jobs(Client.local("cpu"), random_array("float32", SHAPE)).items():
        seconds = interleaved(runs, rounds=3, seconds=0.2, pause=0.05)
        rows.append({"label": label, "seconds": seconds, "scratch_mib": scratch_bytes(runs["quantwire"]) / 2**20})
        print(rows[-1], flush=True)
    save("embeddings", {"rows": rows})


if __name__ == "__main__":
    main()
