"""What transformers would load wrongly or not at all. Each rule comes from loading a small model of that kind."""

import re
from collections.abc import Collection

from quantwire.checkpoints.linears import BERT_TYPES
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.weights import FORMATS

_FOR_EXPERTS = ("fp8", "w8a16", "w4a16", "mxfp4")
"""It merges a layer's experts as it loads them, and with the other formats it drops a tensor of each, or fails."""
_BESIDE_FLOAT_EXPERTS = ("fp8", "fp8-block")
_NEEDS_WEIGHT = ("t5", "mt5", "falcon", "nanochat")
"""These read each Linear's `weight` as they are built, and a packed format has none."""
_ENTERED_SIDEWAYS = (*BERT_TYPES, "distilbert", "t5", "mt5", "bart", "mbart", "whisper")
_EXPERT = re.compile(r"\.experts\.\d+\.")
CHECKED_TYPES = frozenset(
    """
    afmoe apertus arcee aya_vision bart bert bloom camembert cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3
    deepseek_v32 distilbert electra ernie4_5 ernie4_5_moe exaone4 exaone_moe falcon falcon_h1 gemma gemma2 gemma3
    gemma3_text gemma4 gemma4_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt_neox gpt_oss gptj granite granitemoe
    hunyuan_v1_dense hunyuan_v1_moe internvl lfm2 llama llava llava_next llava_onevision mbart minimax minimax_m2
    ministral ministral3 mistral mistral3 mixtral mt5 nanochat nemotron olmo olmo2 olmo3 olmoe opt paligemma phi phi3
    qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    qwen3_vl qwen3_vl_moe qwen4_moe_text qwen4_text roberta seed_oss smollm3 stablelm starcoder2 t5 whisper xlm-roberta
    """.split()  # noqa: SIM905
)
"""`make test-models` loads each of these."""


def _require_experts(format: str, quantized: list[str], floats: list[str]) -> None:
    if quantized and floats:
        raise ArgumentError(
            f"transformers cannot load a model in which some MoE experts are quantized and {show(floats[0])} is not"
        )
    if (quantized or floats) and format not in (formats := _FOR_EXPERTS if quantized else _BESIDE_FLOAT_EXPERTS):
        raise ArgumentError(
            f"transformers cannot load {format} with {'' if quantized else 'un'}quantized MoE experts such as "
            f"{show((quantized or floats)[0])}; choose one of {', '.join(formats)}"
        )


def require_loadable(
    format: str, model_type: str | None, quantized: Collection[str], unknown: Collection[str], skipped: Collection[str]
) -> None:
    """`unknown` are the matrices within numbered layers that are not known to be a Linear's."""
    # It may rename or split such a matrix into a Linear that the config's `ignore` misses, and leave that one random.
    if model_type and model_type not in CHECKED_TYPES and (strange := [*unknown, *filter(_EXPERT.search, quantized)]):
        raise ArgumentError(
            f"transformers is not known to load a quantized {show(model_type)} model right: with "
            f"{show(strange[0])}, its layers are not plain ones like Llama's"
        )
    _require_experts(format, *(sorted(filter(_EXPERT.search, each)) for each in (quantized, [*unknown, *skipped])))
    if FORMATS[format].packing and model_type in _NEEDS_WEIGHT:
        raise ArgumentError(
            f"transformers cannot load a {model_type} model from {format}; choose fp8, fp8-block or w8a8"
        )


def loader_settings(model_type: str | None) -> dict[str, bool]:
    """By default it decodes when the whole model is first called, which `generate` and sentence-transformers skip."""
    return {"dequantize": True} if model_type in _ENTERED_SIDEWAYS else {}


def model_dtype(format: str, dtype: str) -> str:
    """It decodes 4-bit floats to bfloat16, whatever the rest of the model is."""
    return "bfloat16" if FORMATS[format].element == "float4_e2m1fn" else dtype
