"""Each format decodes to its own library's values, and anything else is refused."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from quantwire import Client, QuantwireError
from tests.checkpoints.folders import (
    DOWN,
    FLOATS,
    QUANTIZED_SAMPLES,
    SAMPLES,
    as_in_the_hub_cache,
    changed,
    config_of,
    tensors_of,
    write,
)
from tests.support.server import free_port, running_server


def assert_decodes(convert, source, sample, **options):
    expected = load_file(SAMPLES / sample / "expected.safetensors")
    dtype = next(iter(expected.values())).dtype
    target, report = convert(source, str(dtype).removeprefix("torch."), **options)
    found, before = tensors_of(target), tensors_of(SAMPLES / sample)
    modules = tuple(name.removesuffix("weight") for name in expected)
    untouched = {name: each for name, each in before.items() if not name.startswith(modules) or name.endswith("bias")}
    assert found.keys() == expected.keys() | untouched.keys()
    for name, each in (expected | untouched).items():
        assert found[name].dtype == dtype and torch.equal(found[name], each), name
    assert "quantization_config" not in config_of(target) and len(report["layers"]) == len(expected)
    assert {path.suffix for path in target.iterdir()} <= {".safetensors", ".json", ".md"}
    assert not [
        path for path in target.iterdir() if path.name.startswith(("quant", "hf_", "expected")) or path.is_symlink()
    ]


def test_there_are_samples():
    assert len(QUANTIZED_SAMPLES) == 16


@pytest.mark.parametrize("sample", QUANTIZED_SAMPLES)
def test_a_sample(convert, sample):
    assert_decodes(convert, SAMPLES / sample, sample)


@pytest.mark.parametrize("sample", QUANTIZED_SAMPLES)
def test_in_shards_that_are_links_and_in_many_pieces_through_a_server(convert, small_pieces, qw, tmp_path, sample):
    assert_decodes(convert, as_in_the_hub_cache(changed(sample, tmp_path / "in", shards=3)), sample, client=qw)


def test_pieces_shrink_to_fit_a_server(convert):
    with running_server("--max-body-bytes", 9000) as server, Client(server.url) as qw:
        for sample in ("awq_gemm", "gptq_v1_actorder", "bnb_nf4_nested", "ct_w4a16_asym"):
            assert_decodes(convert, SAMPLES / sample, sample, client=qw)


@pytest.mark.parametrize("sample", ["gptq_v1_actorder", "ct_nvfp4a16", "gptoss_mxfp4"])
def test_another_dtype_is_one_rounding_from_the_exact_values(convert, sample):
    exact, expected = (
        tensors_of(convert(SAMPLES / sample, "float32")[0]),
        load_file(SAMPLES / sample / "expected.safetensors"),
    )
    assert all(torch.equal(exact[name].to(each.dtype), each) for name, each in expected.items())
    other = torch.float16 if "gptq" not in sample else torch.bfloat16
    target, _ = convert(SAMPLES / sample, name := str(other).removeprefix("torch."))
    assert all(torch.equal(each, exact[name].to(other)) for name, each in tensors_of(target).items())
    assert config_of(target)["dtype"] == name


@pytest.mark.parametrize("shape", [(192, 320), (192, 256), (1, 1), (300, 129)])
def test_block_fp8_with_short_edges(convert, small_pieces, tmp_path, shape):
    weight = torch.randn(shape).to(torch.float8_e4m3fn)
    scale = torch.rand([-(-size // 128) for size in shape])
    source = write(tmp_path / "in", {"a.weight": weight, "a.weight_scale_inv": scale}, config_of(SAMPLES / "fp8_block"))
    spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    assert torch.equal(tensors_of(convert(source, "bfloat16")[0])["a.weight"], (weight.float() * spread).bfloat16())


@pytest.mark.parametrize("shape", [(37, 100), (7, 333)])
def test_bitsandbytes_fp4_whose_blocks_run_on_into_the_next_row(convert, small_pieces, tmp_path, shape):
    count, state = shape[0] * shape[1], json.dumps({"shape": shape, "blocksize": 64, "dtype": "float32"})
    data, table, scale = (
        torch.randint(256, (-(-count // 2), 1), dtype=torch.uint8),
        torch.randn(16),
        torch.rand(-(-count // 64)),
    )
    tensors = {"a.weight": data, "a.weight.absmax": scale, "a.weight.quant_map": table}
    tensors["a.weight.quant_state.bitsandbytes__fp4"] = torch.tensor(list(state.encode()), dtype=torch.uint8)
    source = write(
        tmp_path / "in", tensors, {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    )
    expected = (
        table[torch.cat([data >> 4, data & 15], 1).flatten()[:count].long()] * scale.repeat_interleave(64)[:count]
    )
    assert torch.equal(tensors_of(convert(source, "float32")[0])["a.weight"], expected.view(shape))


def test_a_gptq_zero_point_of_zero_has_borrowed_from_its_neighbour(convert, tmp_path):
    zeros = tensors_of(SAMPLES / "gptq_v2_gptqmodel")[f"{DOWN}.qzeros"] & ~0xF00
    second = changed("gptq_v2_gptqmodel", tmp_path / "2", {f"{DOWN}.qzeros": zeros})
    first = changed(
        "gptq_v2_gptqmodel", tmp_path / "1", {f"{DOWN}.qzeros": zeros - 0x11111111}, {"checkpoint_format": "gptq"}
    )
    assert torch.equal(*(tensors_of(convert(each, "float16")[0])[f"{DOWN}.weight"] for each in (first, second)))


def scheme(sample, **weights):
    (group,) = config_of(SAMPLES / sample)["quantization_config"]["config_groups"].values()
    return group | {"weights": group["weights"] | weights}


def test_compressed_tensors_with_two_groups_one_scale_and_static_activations(convert, small_pieces, tmp_path):
    weight = torch.randn(64, 320).to(torch.float8_e4m3fn)
    tensors = dict.fromkeys([f"{DOWN}.weight_packed", f"{DOWN}.weight_shape"]) | {f"{DOWN}.weight": weight}
    tensors |= {f"{DOWN}.weight_scale": torch.tensor([0.25]), f"{DOWN}.input_scale": torch.ones(1)}
    groups = {"a": scheme("ct_w4a16"), "b": scheme("ct_fp8_dynamic", strategy="tensor") | {"targets": ["re:.*down_"]}}
    found = tensors_of(convert(changed("ct_w4a16", tmp_path / "in", tensors, {"config_groups": groups}), "bfloat16")[0])
    expected = load_file(SAMPLES / "ct_w4a16" / "expected.safetensors") | {f"{DOWN}.weight": weight.bfloat16() / 4}
    assert all(torch.equal(found[name], each) for name, each in expected.items()) and len(found) == 12


def test_compressed_tensors_in_activation_order(convert, tmp_path):
    indices = (torch.randperm(320, generator=torch.Generator().manual_seed(0)) // 32).int()
    source = changed("ct_w4a16", tmp_path / "in", {f"{DOWN}.weight_g_idx": indices})
    scale, plain = (
        tensors_of(source)[f"{DOWN}.weight_scale"].float(),
        tensors_of(convert(SAMPLES / "ct_w4a16", "float32")[0]),
    )
    codes = (plain[f"{DOWN}.weight"] / scale.repeat_interleave(32, 1)).round()
    assert torch.equal(tensors_of(convert(source, "float32")[0])[f"{DOWN}.weight"], codes * scale[:, indices.long()])


def test_an_export_of_modelopt_whose_config_is_silent(convert, tmp_path):
    source = changed("modelopt_nvfp4", tmp_path / "in", quantization_config=None)
    (source / "hf_quant_config.json").write_bytes((SAMPLES / "modelopt_nvfp4" / "hf_quant_config.json").read_bytes())
    assert_decodes(convert, source, "modelopt_nvfp4")


def test_early_exports(convert, tmp_path):
    zeros = {f"{DOWN}.weight_zero_point": torch.zeros(64, 1, dtype=torch.int8)}
    assert_decodes(convert, changed("ct_w8a8", tmp_path / "zeros", zeros), "ct_w8a8")
    assert_decodes(
        convert, changed("bnb_int8", tmp_path / "unnamed", quantization_config={"load_in_8bit": True}), "bnb_int8"
    )
    source = changed("gptq_v1_sym", tmp_path / "apart", quantization_config=None)
    (source / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": false}')
    assert_decodes(convert, source, "gptq_v1_sym")


def test_the_config_may_name_the_weights(convert, tmp_path):
    source = changed("ct_source", tmp_path / "in", transformers_weights="other.safetensors")
    save_file({"a.weight": torch.ones(2)}, source / "other.safetensors")
    target, _ = convert(source, "float16")
    assert list(tensors_of(target)) == ["a.weight"] and "transformers_weights" not in config_of(target)
    assert not (target / "model.safetensors").exists()


def test_what_overflows_the_models_own_float16_is_refused(convert, tmp_path):
    source = changed(
        "ct_fp8_dynamic", tmp_path / "in", {f"{DOWN}.weight_scale": torch.full([64, 1], 1e4)}, dtype="float16"
    )
    with pytest.raises(QuantwireError, match=r"down_proj\.weight': .*beyond"):
        convert(source, "float16")


@pytest.mark.parametrize(
    ("sample", "change", "message"),
    [
        ("awq_gemm", {"settings": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
        ("awq_gemm", {"settings": {"version": "GEMV"}}, "version is 'GEMV'"),
        ("awq_gemm", {"settings": {"group_size": 64}}, "scales' is float16"),
        ("awq_gemm", {"quantization_config": None}, "has no quantization_config"),
        ("gptq_v1_sym", {"settings": {"bits": 8}}, "bits is 8"),
        ("gptq_v1_sym", {"settings": {"checkpoint_format": "marlin"}}, "'marlin'"),
        ("gptq_v1_sym", {"tensors": {f"{DOWN}.qzeros": None}}, "qzeros' is missing"),
        ("gptq_v1_actorder", {"tensors": {f"{DOWN}.g_idx": None}}, "has no g_idx"),
        ("gptq_v1_actorder", {"tensors": {f"{DOWN}.g_idx": torch.full([320], 10).int()}}, "g_idx' holds 10"),
        ("fp8_block", {"settings": {"weight_block_size": None}}, "weight_block_size is None"),
        ("fp8_block", {"settings": {"weight_block_size": [64, 64]}}, r"expected .* \[4, 4\]"),
        ("fp8_block", {"tensors": {f"{DOWN}.weight_scale_inv": None}}, "float8_e4m3fn"),
        ("modelopt_nvfp4", {"settings": {"quant_algo": "NVFP4_AWQ"}}, "'NVFP4_AWQ'"),
        ("bnb_nf4_nested", {"settings": {"bnb_4bit_quant_type": "fp4"}}, "no part of what the config says"),
        ("bnb_int8", {"tensors": {f"{DOWN}.weight_format": torch.tensor(2, dtype=torch.uint8)}}, "tiled order"),
        ("ct_w4a16", {"settings": {"config_groups": {"a": scheme("ct_w4a16", num_bits=3)}}}, "num_bits 3"),
        ("ct_w4a16", {"settings": {"config_groups": {"a": scheme("ct_w4a16", actorder="group")}}}, "no weight_g_idx"),
        ("ct_w4a16", {"settings": {"format": "marlin-24"}}, "'marlin-24'"),
        ("ct_w4a16", {"settings": {"transform_config": {"config_groups": {"u": {}}}}}, "transform_config"),
        ("ct_w4a16", {"settings": {"sparsity_config": {"format": "sparse-24-bitmask"}}}, "'sparse-24-bitmask'"),
        ("ct_w8a8", {"tensors": {f"{DOWN}.weight_zero_point": torch.ones(64, 1).char()}}, "weight_zero_point"),
        ("ct_w4a16_asym", {"settings": {"config_groups": {"a": scheme("ct_w4a16")}}}, "weight_zero_point"),
        ("ct_nvfp4a16", {"tensors": {f"{DOWN}.weight_global_scale": torch.tensor([np.nan])}}, "global_scale' is NaN"),
        ("ct_source", {"settings": {"quant_method": "gptq", "bits": 4, "group_size": 32}}, "no tensor is"),
    ],
)
def test_refused_by_name_before_any_call(convert, tmp_path, sample, change, message):
    nobody = Client(f"http://127.0.0.1:{free_port()}", retries=0)
    with pytest.raises(QuantwireError, match=message):
        convert(changed(sample, tmp_path / "in", **change), "bfloat16", nobody)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "is not JSON"),
        ("model-1.safetensors", None, "model-1.safetensors is missing"),
        ("model-1.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model-1.safetensors", (FLOATS / "model.safetensors").read_bytes()[:-9], "cut off"),
        ("model-1.safetensors", (FLOATS / "model.safetensors").read_bytes(), "is in both"),
        ("model.safetensors.index.json", None, "only safetensors weights are read"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "model-0.safetensors"}}', "lists 'a'"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../x.safetensors"}}', "a shard in its folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_folder(convert, tmp_path, name, content, message):
    path = changed("ct_source", tmp_path / "in", shards=2) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(QuantwireError, match=message):
        convert(path.parent, "w8a8")
