"""Stores all-MiniLM-L6-v2 embeddings as int8, and measures how many of float32's nearest neighbours are kept.

The corpus is the first lines of docstrings in Python's standard library.

    pip install transformers && python examples/embeddings_int8.py [URL]
"""

import ast
import sys
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from quantwire import Client, ops

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUERIES, NEIGHBOURS, SENTENCES = 200, 10, 2200


def docstrings():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                yield text.splitlines()[0]


def embed(sentences):
    tokens = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
    mask = tokens.attention_mask[..., None]
    return (model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)


model, tokenizer = AutoModel.from_pretrained(NAME).eval().requires_grad_(False), AutoTokenizer.from_pretrained(NAME)
sentences = list(dict.fromkeys(docstrings()))[:SENTENCES]
embeddings = torch.cat([embed(sentences[start : start + 100]) for start in range(0, len(sentences), 100)])
embeddings = embeddings[torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(0))]

with Client(*sys.argv[1:]) as qw:
    unit = qw.l2_normalize(embeddings)
    codes, scales = qw.chain(embeddings, [ops.L2Normalize(), ops.DynamicQuantize()])

exact = (unit[:QUERIES] @ unit[QUERIES:].T).topk(NEIGHBOURS).indices
found = ((codes[:QUERIES].int() @ codes[QUERIES:].int().T) * scales[QUERIES:].T).topk(NEIGHBOURS).indices
recall = float((exact[:, :, None] == found[:, None, :]).any(2).float().mean())
print(f"recall@{NEIGHBOURS} against float32: {recall:.3f}")
print(f"bytes a vector: {codes.shape[1] + 4}, down from {4 * unit.shape[1]}")
assert recall > 0.97
