"""transformers is the judge: it loads what is written, with the weights that were meant, or that is refused."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from quantwire import ArgumentError
from quantwire.checkpoints.loading import CHECKED_TYPES
from tests.checkpoints.folders import SAMPLES, WRITTEN, changed, tensors_of

SIZES = {
    128: "hidden_size d_model n_embd dim moe_intermediate_size shared_expert_intermediate_size word_embed_proj_dim "
    "embedding_size kv_lora_rank q_lora_rank out_hidden_size embed_dim",
    192: "hidden_dim intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim",
    300: "vocab_size vocab_size_per_layer_input",
    32: "head_dim d_kv",
    16: "rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_hidden_layers num_experts num_local_experts n_routed_experts",
    2: "n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers num_experts_per_tok eos_token_id",
    1: "n_group topk_group first_k_dense_replace depth bos_token_id",
    0: "pad_token_id decoder_start_token_id",
}
TOKENS = torch.arange(3, 19)[None]


def shrunk(config):
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in vars(config)}
    if "qk_rope_head_dim" in vars(config):
        sizes.pop("head_dim", None)
    if config.model_type in ("qwen2_vl_text", "qwen2_5_vl_text"):
        sizes["rope_parameters"] = config.rope_parameters | {"mrope_section": [4, 6, 6]}
    return sizes


def tiny_model(folder, kind, dtype=torch.bfloat16, **more):
    """Returns the class that loads it."""
    default = transformers.AutoConfig.for_model(kind)
    settings, loader = shrunk(default) | more, transformers.AutoModelForCausalLM
    if "text_config" in default.sub_configs:
        loader = transformers.AutoModelForImageTextToText
        for name in default.sub_configs:
            if part := getattr(default, name):
                by_layer = ("layer_types", "mlp_layer_types", "per_layer_config")
                settings[name] = {key: each for key, each in part.to_dict().items() if key not in by_layer} | shrunk(
                    part
                )
    elif default.is_encoder_decoder:
        loader = transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else transformers.AutoModelForSeq2SeqLM
    elif kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        loader = transformers.AutoModelForMaskedLM
    torch.manual_seed(0)
    loader.from_config(type(default)(**settings)).to(dtype).save_pretrained(folder)
    return loader


def input_for(model):
    return torch.ones(1, 80, 3000, dtype=model.dtype) if model.config.model_type == "whisper" else TOKENS


def run(model):
    with torch.no_grad():
        return model(input_for(model), **({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}))[
            0
        ].float()


def assert_loads(convert, loader, target):
    model, faults = loader.from_pretrained(target, output_loading_info=True)
    assert not any(faults.values())
    if model.config.is_encoder_decoder or loader is transformers.AutoModelForMaskedLM:
        # As `generate` and sentence-transformers do, this passes by the hook on the whole model.
        (model.get_encoder() if model.config.is_encoder_decoder else model.base_model)(input_for(model))
    plain = loader.from_pretrained(convert(target, str(model.dtype).removeprefix("torch."))[0])
    found, expected = run(model), run(plain)
    assert (found - expected).norm() < 0.5 * expected.norm()  # Activations may be quantized too, and routers flip.
    decoded = model.state_dict()
    assert [name for name, each in plain.state_dict().items() if not torch.equal(decoded[name], each)] == []


REFUSED = {
    "qwen3_moe": ["fp8-block", "w8a8", "w4a16-asym", "nvfp4"],
    "t5": ["w8a16", "w4a16", "w4a16-asym", "nvfp4", "mxfp4"],
    "gpt2": WRITTEN,
}


@pytest.mark.parametrize("to", WRITTEN)
@pytest.mark.parametrize("kind", ["llama", "tied llama", "qwen3_moe", "gpt2", "bert", "t5"])
def test_a_tiny_model_loads_or_is_refused(convert, tmp_path, kind, to):
    more = {"tie_word_embeddings": True} if "tied" in kind else {}
    loader = tiny_model(tmp_path / "in", kind.split()[-1], torch.float32 if kind == "bert" else torch.bfloat16, **more)
    if to in REFUSED.get(kind, ()):
        with pytest.raises(ArgumentError, match=r"transformers cannot load|Conv1D"):
            convert(tmp_path / "in", to)
        return
    target, report = convert(tmp_path / "in", to)
    assert_loads(convert, loader, target)
    assert not [layer for layer in report["layers"] if layer["name"].endswith(("head", "gate", "embeddings", "tokens"))]


@pytest.mark.parametrize(
    ("kind", "to", "skip", "loads"),
    [
        ("llama", "w4a16", "*.layers.1", True),
        ("bert", "w8a16", "*.attention.output.dense", True),
        ("qwen3_moe", "fp8-block", "*.experts.*", True),
        ("qwen3_moe", "w4a16", "*.experts.*", False),
        ("qwen3_moe", "fp8", "*.experts.1", False),
    ],
)
def test_with_modules_skipped(convert, tmp_path, kind, to, skip, loads):
    loader = tiny_model(tmp_path / "in", kind)
    if loads:
        assert_loads(convert, loader, convert(tmp_path / "in", to, skip=skip)[0])
    else:
        with pytest.raises(ArgumentError, match="MoE experts"):
            convert(tmp_path / "in", to, skip=skip)


def test_classes_with_another_prefix_or_a_new_head_get_the_same_layers(convert, tmp_path):
    tiny_model(tmp_path / "in", "llama")
    target, _ = convert(tmp_path / "in", "w4a16", skip="*.layers.0.mlp.up_proj")
    name, base = "layers.0.mlp.up_proj.weight", transformers.AutoModel.from_pretrained(target)
    assert torch.equal(base.state_dict()[name], tensors_of(tmp_path / "in")[f"model.{name}"])
    _, faults = transformers.AutoModelForSequenceClassification.from_pretrained(target, output_loading_info=True)
    assert set(faults["missing_keys"]) == {"score.weight"}


@pytest.mark.parametrize("sample", ["gptoss_mxfp4", "awq_gemm", "bnb_nf4_nested"])
def test_a_published_format_becomes_one_that_loads(convert, sample):
    assert_loads(convert, transformers.AutoModelForCausalLM, convert(SAMPLES / sample, "w4a16")[0])


def test_an_unknown_type_must_have_plain_layers(convert, tmp_path):
    assert convert(changed("ct_source", tmp_path / "plain", model_type="novel"), "fp8")[1]["layers"]
    strange = {"model.layers.0.mlp.router.weight": torch.ones(4, 64)}
    with pytest.raises(ArgumentError, match=r"'novel' model right: with 'model\.layers\.0\.mlp\.router'"):
        convert(changed("ct_source", tmp_path / "strange", strange, model_type="novel"), "fp8")


@pytest.mark.models
@pytest.mark.parametrize("kind", sorted(CHECKED_TYPES))
def test_each_checked_type(convert, tmp_path, kind):
    loader = tiny_model(tmp_path / "in", kind)
    for to in ["fp8", *["w4a16"] * (kind not in ("t5", "mt5", "falcon", "nanochat"))]:
        assert_loads(convert, loader, convert(tmp_path / "in", to)[0])


@pytest.mark.models
@pytest.mark.parametrize("to", WRITTEN)
def test_smollm2_still_talks_sense(convert, to):
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    target, _ = convert(source, to)
    tokenizer, model = (
        each.from_pretrained(target) for each in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=9, do_sample=False)[0])
