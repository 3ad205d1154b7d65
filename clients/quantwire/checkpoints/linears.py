"""Which modules are known to be Linear layers. A checkpoint does not say, and a wrong guess loads without an error."""

import re
from collections.abc import Collection, Iterator

_DECODER = (
    r"((model|language_model)\.)*layers\.\d+\.("
    r"self_attn\.((q|k|v|o|qkv|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|dense)"
    r"|(mlp|block_sparse_moe)\.(shared_experts?\.|experts\.\d+\.)?((gate|up|down|gate_up)_proj|w[123]|fc[12]))"
)
"""Llama's names, which most decoders share."""
BERT_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "electra")
_OWN_NAMES = {
    BERT_TYPES: r"self\.(query|key|value)|(intermediate|output)\.dense",
    ("distilbert",): r"(q|k|v|out)_lin|lin[12]",
    ("t5", "mt5"): r"(SelfAttention|EncDecAttention)\.[qkvo]|DenseReluDense\.(wi|wi_0|wi_1|wo)",
    ("gpt_neox", "falcon", "bloom"): r"query_key_value|dense|dense_h_to_4h|dense_4h_to_h",
    ("opt", "bart", "mbart", "whisper"): r"(q|k|v|out)_proj|fc[12]",
    ("gptj",): r"(q|k|v|out)_proj|fc_(in|out)",
    ("starcoder2",): r"[qkvo]_proj|c_(fc|proj)",
}
"""By `model_type`: how the names end, within a numbered layer."""
_FUSED = {
    sibling: siblings[0]
    for siblings in (
        ("q_proj", "k_proj", "v_proj"),
        ("gate_proj", "up_proj"),
        ("w1", "w3"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("query", "key", "value"),
    )
    for sibling in siblings
}
_NUMBERED = r".*\.\d+\."


def linear_names(model_type: str | None) -> re.Pattern[str]:
    endings = next((names for types, names in _OWN_NAMES.items() if model_type in types), None)
    return re.compile(rf"{_NUMBERED}(.*\.)?({endings})" if endings else _DECODER)


def is_within_a_layer(name: str) -> bool:
    return re.match(_NUMBERED, name) is not None


def fused_with(module: str) -> str:
    """A name that is the same for modules which vLLM joins into one, and which must share a global scale."""
    parent, _, own = module.rpartition(".")
    return f"{parent}.{_FUSED.get(own, own)}"


def _runs(module: str) -> Iterator[tuple[str, ...]]:
    """Of neighbouring parts of a name: from the start, and then the shortest first."""
    parts = tuple(module.split("."))
    return (parts[start:stop] for stop in range(1, len(parts) + 1) for start in reversed(range(stop)))


def ignore_list(quantized: Collection[str], others: Collection[str], matrices: Collection[str]) -> list[str]:
    """Names, and then patterns, since a loader may add a prefix, rename a parent or make a head.

    One pattern takes all that is outside the layers. Each of `matrices` has the least of its name that sets it apart.
    """
    taken = {run for module in quantized for run in _runs(module)}
    marks = {
        next((run for run in _runs(module) if run not in taken and not run[0].isdigit()), ()): None
        for module in matrices
    }
    patterns = [rf"re:(.*\.)?{re.escape('.'.join(mark))}(\.|$)" for mark in marks if mark]
    return [*dict.fromkeys(["lm_head", *others]), f"re:(?!{_NUMBERED})", *patterns]
