"""Shrinks a folder of all-MiniLM-L6-v2 embeddings for FAISS, and measures recall as each index sees it.

The corpus is the first lines of docstrings in Python's standard library.

    pip install sentence-transformers faiss-cpu && python examples/embeddings_index.py [URL]
"""

import ast
import json
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import chdir
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file
from sentence_transformers import SentenceTransformer

from quantwire import Client

QUERIES, NEIGHBOURS, CANDIDATES, SENTENCES, WIDTH, KEPT = 200, 10, 100, 2200, 384, 192
RANGE = {"op": "quantize_range", "min": "min", "max": "max"}
TRUNCATE = [{"op": "truncate_dim", "size": KEPT}, {"op": "l2_normalize"}]


def docstrings():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                yield text.splitlines()[0]


def apply(op, target, *more):
    """`quantwire apply` over the corpus: on the server if one is named, and otherwise in that process."""
    where = [] if "--pipelines" in more or not sys.argv[1:] else ["--url", sys.argv[1]]
    command = ["apply", op, "corpus", "-o", target, "--column", "embedding", *more, *where]
    subprocess.run([sys.executable, "-m", "quantwire.cli", *command], check=True, stdout=subprocess.DEVNULL)


def calibrate():
    apply("stats", "columns.safetensors")
    apply("stats", "whole.safetensors", "--set", "per_tensor=true")
    apply(
        "chain", "short.safetensors", "--set", f"steps={json.dumps([*TRUNCATE, {'op': 'stats', 'per_tensor': True}])}"
    )
    pipelines = {
        "uint8": {"tensors": "columns.safetensors", "steps": [RANGE | {"dtype": "uint8"}]},
        "int8_by_column": {"tensors": "columns.safetensors", "steps": [RANGE]},
        "int8": {"tensors": "whole.safetensors", "steps": [RANGE]},
        "short_int8": {"tensors": "short.safetensors", "steps": [*TRUNCATE, RANGE]},
        "int8_by_row": {"steps": [{"op": "dynamic_quantize"}]},
        "bits": {"steps": [{"op": "binarize"}]},
    }
    given = {"input": {"dtype": "float32", "shape": [-1, WIDTH]}}
    Path("pipelines.yaml").write_text(json.dumps({name: each | given for name, each in pipelines.items()}))


def corpus_codes(pipeline):
    apply(pipeline, pipeline, "--pipelines", "pipelines.yaml")
    return np.stack(pq.read_table(pipeline)["embedding"].to_numpy())


def search_decoded(codes, queries):
    """FAISS's own 8-bit index decodes with the same ranges, and takes float queries."""
    ranges = load_file("columns.safetensors")
    index = faiss.IndexScalarQuantizer(WIDTH, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT)
    faiss.copy_array_to_vector(np.concatenate([ranges["min"], ranges["max"] - ranges["min"]]), index.sq.trained)
    index.is_trained = True
    index.add_sa_codes(codes)
    return index.search(queries, NEIGHBOURS)[1], index


def search_int8(codes, query_codes):
    """An int8 index compares the codes themselves. Their zero is not the embeddings', so it must use distances."""
    index = faiss.IndexScalarQuantizer(codes.shape[1], faiss.ScalarQuantizer.QT_8bit_direct_signed, faiss.METRIC_L2)
    index.add(codes.astype(np.float32))
    return index.search(query_codes.astype(np.float32), NEIGHBOURS)[1]


def search_bits(codes, query_codes, count):
    index = faiss.IndexBinaryFlat(WIDTH)
    index.add(codes)
    return index.search(query_codes, count)[1]


def rescored(candidates, queries, decoded):
    scores = np.einsum("qd,qcd->qc", queries, np.stack([decoded.reconstruct_batch(each) for each in candidates]))
    return np.take_along_axis(candidates, np.argsort(-scores)[:, :NEIGHBOURS], 1)


sentences = list(dict.fromkeys(docstrings()))[:SENTENCES]
embeddings = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(sentences)
queries, corpus = np.split(np.random.default_rng(0).permutation(embeddings), [QUERIES])
exact = np.argsort(-queries @ corpus.T)[:, :NEIGHBOURS]

with tempfile.TemporaryDirectory() as folder, chdir(folder):
    Path("corpus").mkdir()
    for index, part in enumerate(np.array_split(corpus, 4)):
        pq.write_table(pa.table({"embedding": list(part)}), f"corpus/part-{index:05}.parquet")
    calibrate()
    qw = Client.local("cpu", "pipelines.yaml")  # Or a server that has the same file.
    found = {}
    found["uint8"], decoded = search_decoded(corpus_codes("uint8"), queries)
    for name in ("int8", "int8_by_column", "int8_by_row", "short_int8"):
        found[name] = search_int8(corpus_codes(name), qw.run(name, queries)["y"])
    bits = corpus_codes("bits"), qw.run("bits", queries)["y"]
    found["bits"] = search_bits(*bits, NEIGHBOURS)
    found["bits, rescored"] = rescored(search_bits(*bits, CANDIDATES), queries, decoded)

recalls = {name: (exact[:, :, None] == each[:, None, :]).any(2).mean() for name, each in found.items()}
for name, recall in recalls.items():
    print(f"recall@{NEIGHBOURS} of {name}: {recall:.3f}")
assert min(recalls["uint8"], recalls["int8"], recalls["bits, rescored"]) > 0.95
