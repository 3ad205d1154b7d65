"""What is written: its numbers beside llm-compressor's, its folder, and the command."""

import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantwire
from quantwire import ArgumentError
from tests.checkpoints.folders import (
    DOWN,
    FLOATS,
    QUANTIZED_SAMPLES,
    SAMPLES,
    WRITTEN,
    changed,
    config_of,
    tensors_of,
    write,
)
from tests.support.server import environment

ORIGINAL = tensors_of(FLOATS)
LINEARS = [name for name in ORIGINAL if "_proj" in name]
PEERS = {"fp8": "fp8_dynamic", "fp8-block": "fp8_block", "nvfp4": "nvfp4a16", "mxfp4": "mxfp4a16"}


def error_of(found, names=LINEARS, original=ORIGINAL):
    change = sum((found[name].double() - original[name].double()).square().sum() for name in names)
    return (change / sum(original[name].double().square().sum() for name in names)).sqrt().item()


def same(first, second):
    as_bytes = [
        {name: (each.dtype, each.shape, each.flatten().view(torch.uint8).tolist()) for name, each in some.items()}
        for some in (first, second)
    ]
    return as_bytes[0] == as_bytes[1]


@pytest.mark.parametrize("to", [each for each in WRITTEN if each != "w8a16"])
def test_the_peers_tensors_and_scales_with_no_more_error(convert, to):
    peer = SAMPLES / f"ct_{PEERS.get(to, to).replace('-', '_')}"
    target, report = convert(FLOATS, to, group_size=32 if "w4" in to else None)
    ours, theirs = tensors_of(target), tensors_of(peer)
    assert {name: (each.dtype, each.shape) for name, each in ours.items()} == {
        name: (each.dtype, each.shape) for name, each in theirs.items()
    }
    stable = [
        name for name in ours if "_proj" not in name or (to != "nvfp4" and name.endswith(("scale", "point", "shape")))
    ]
    assert same(*({name: some[name] for name in stable} for some in (ours, theirs)))
    decoded = tensors_of(convert(target, "bfloat16")[0])
    assert error_of(decoded) <= error_of(load_file(peer / "expected.safetensors")) * (0.9 if to == "nvfp4" else 1)
    assert report["error"] == pytest.approx(error_of(decoded), 1e-5)
    for layer in report["layers"]:
        assert layer["error"] == pytest.approx(error_of(decoded, [f"{layer['name']}.weight"]), 1e-5)
    assert len(report["layers"]) == 7 and sorted(report["copied"]) == sorted(ORIGINAL.keys() - LINEARS)


@pytest.mark.parametrize("to", [*WRITTEN, "float16"])
def test_pieces_shards_and_a_server_change_nothing(convert, qw, request, tmp_path, to):
    whole, _ = convert(FLOATS, to)
    request.getfixturevalue("small_pieces")
    parted, _ = convert(changed("ct_source", tmp_path / "in", shards=5), to, qw)
    assert same(tensors_of(whole), tensors_of(parted))


@pytest.mark.parametrize(("sample", "to"), list(zip(QUANTIZED_SAMPLES, WRITTEN * 2, strict=True)))
def test_from_one_format_to_another_is_as_by_way_of_floats(convert, small_pieces, sample, to):
    floats, _ = convert(SAMPLES / sample, config_of(SAMPLES / sample)["dtype"])
    assert same(*(tensors_of(convert(each, to)[0]) for each in (SAMPLES / sample, floats)))


def test_signed_scales(convert):
    (plain, before), (signed, after) = (convert(FLOATS, "w4a16", signed_scales=each) for each in (False, True))
    assert [(tensors_of(each)[f"{DOWN}.weight_scale"] < 0).any() for each in (plain, signed)] == [False, True]
    assert after["error"] < 0.95 * before["error"]


def test_modules_that_vllm_joins_share_a_global_scale(convert, tmp_path):
    keys = "model.layers.0.self_attn.k_proj.weight"
    found = tensors_of(convert(changed("ct_source", tmp_path / "in", {keys: ORIGINAL[keys] * 8}, shards=3), "nvfp4")[0])
    scales = {name.split(".")[-2][:-5]: each.item() for name, each in found.items() if "global" in name}
    assert scales["q"] == scales["k"] == scales["v"] == pytest.approx(336 / ORIGINAL[keys].abs().max().item())
    assert scales["gate"] == scales["up"] and len(set(scales.values())) == 4


def test_the_group_is_the_largest_that_fits(convert):
    target, report = convert(FLOATS, "w4a16")
    (group,) = config_of(target)["quantization_config"]["config_groups"].values()
    assert group["weights"]["group_size"] == report["group_size"] == 64 and "group size is 64" in report["notes"][0]


@pytest.mark.parametrize("skip", ["*.mlp.*", ["model.layers.0.mlp"], ["*.down_proj.weight", "*.[gu]*_proj", "lm_head"]])
def test_skip(convert, skip):
    target, report = convert(FLOATS, "w8a8", skip=skip)
    assert torch.equal(tensors_of(target)[f"{DOWN}.weight"], ORIGINAL[f"{DOWN}.weight"]) and len(report["layers"]) == 4
    assert {DOWN, "lm_head", "model.embed_tokens", "model.norm"} <= set(
        config_of(target)["quantization_config"]["ignore"]
    )


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("int4", {}, "expected one of bfloat16"),
        ("w4a16", {"group_size": 128}, "128 does not divide the width"),
        ("w4a16", {"group_size": 0}, "a positive integer"),
        ("nvfp4", {"group_size": 32}, "does not fit nvfp4"),
        ("float16", {"group_size": 32}, "does not fit float16"),
        ("w4a16-asym", {"signed_scales": True}, "for w4a16"),
        ("w8a8", {"skip": ["down_proj"]}, "matches no module"),
        ("w8a8", {"skip": [1]}, "expected globs"),
        ("w8a8", {"skip": ["*"]}, "leaves no module"),
    ],
)
def test_options_that_do_not_fit(convert, to, options, message):
    with pytest.raises(ArgumentError, match=message):
        convert(FLOATS, to, **options)


@pytest.mark.parametrize("to", ["w4a16", "fp8", "nvfp4", "bfloat16", "float32"])
@pytest.mark.parametrize("name", [f"{DOWN}.weight", "model.embed_tokens.weight"])
def test_nan_is_refused_by_name(convert, tmp_path, name, to):
    spoiled = ORIGINAL[name].clone()
    spoiled[-1, -1] = torch.nan
    with pytest.raises(ArgumentError, match=f"'{name}': .*NaN"):
        convert(changed("ct_source", tmp_path / "in", {name: spoiled}), to, report=tmp_path / "report.json")
    assert not (tmp_path / "report.json").exists()


def test_what_float16_cannot_hold_is_refused_but_a_mask_is_kept(convert, tmp_path):
    others = {
        "mask": torch.tensor([[0, -torch.inf]]).bfloat16(),
        "causal": torch.ones(2, 2).bool(),
        "ids": torch.arange(3),
    }
    others |= {"masked_bias": torch.tensor(-1e9), "empty": torch.ones(0, 2), "gate.correction": torch.tensor([1.00001])}
    found = tensors_of(convert(changed("ct_source", tmp_path / "in", others), "float16")[0])
    assert same({name: found[name] for name in others}, others | {"mask": others["mask"].half()})
    with pytest.raises(ArgumentError, match=r"'model\.norm\.weight': .*beyond"):
        convert(
            changed("ct_source", tmp_path / "large", {"model.norm.weight": torch.full([64], 1e5).bfloat16()}), "float16"
        )


def test_a_long_vector_is_cut_too(convert, small_pieces, tmp_path):
    steps, vector = [], torch.randn(50_000)
    target, _ = convert(write(tmp_path / "in", {"a.weight": vector}, {}), "float16", on_progress=steps.append)
    assert len(steps) == 50 and torch.equal(tensors_of(target)["a.weight"], vector.half())


def test_the_other_files_go_along(convert, tmp_path):
    source = changed("ct_source", tmp_path / "in", shards=2)
    kept = ["tokenizer.json", "1_Pooling/config.json", "2_Dense/model.safetensors", ".gitattributes"]
    for name in [*kept, "pytorch_model.bin", "original/consolidated.00.pth", ".git/HEAD"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    save_file({"mtp.fc.weight": torch.ones(2)}, source / "mtp.safetensors")
    target, report = convert(source, "fp8", report=tmp_path / "out0" / "report.json")
    own = [
        "config.json",
        "model-0.safetensors",
        "model-1.safetensors",
        "model.safetensors.index.json",
        "report.json",
        "mtp.safetensors",
    ]
    assert sorted(str(path.relative_to(target)) for path in target.rglob("*") if path.is_file()) == sorted(kept + own)
    assert [(target / name).read_text() for name in kept] == kept and "pytorch_model.bin" in report["notes"][-1]
    assert json.loads((target / "report.json").read_text()) == report


def test_nothing_that_exists_is_replaced(here, tmp_path):
    source = changed("ct_source", tmp_path / "in")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "mine").write_text("")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for target, report in [
        ("taken", None),
        ("in", None),
        ("in/new", None),
        ("new", "in/config.json"),
        ("new", "new/config.json/x"),
    ]:
        with pytest.raises(ArgumentError):
            quantwire.convert(source, tmp_path / target, "fp8", here, report=report and tmp_path / report)
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


def test_on_another_thread_with_progress(convert, tmp_path):
    fractions = []
    with ThreadPoolExecutor() as pool:
        pool.submit(convert, FLOATS, "nvfp4", None, report=tmp_path / "r.json", on_progress=fractions.append).result()
    assert sum(fractions) == pytest.approx(1) and (tmp_path / "r.json").exists()


def command(folder, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    line = [sys.executable, "-m", "quantwire.cli", *map(str, arguments)]
    return subprocess.run(line, cwd=folder, env=environment(TERM="xterm"), text=True, **options)


def test_the_command_shows_a_bar_and_then_a_summary(tmp_path):
    screen, terminal = pty.openpty()
    done = command(tmp_path, "convert", FLOATS, "-o", "out", "--to", "W4A16", "--report", "r.json", stderr=terminal)
    worst = max(json.loads((tmp_path / "r.json").read_text())["layers"], key=lambda layer: layer["error"])
    assert "━" in os.read(screen, 1 << 16).decode(errors="ignore")
    for part in ("group size is 64", "156.0 kB of bfloat16 to 47.9 kB", "7 layers", "5 tensors copied", worst["name"]):
        assert part in done.stdout


def test_the_command_through_a_server_and_its_refusals(server, tmp_path):
    before = server.metric("quantwire_calls_total")
    line = "convert", FLOATS, "-o", "out", "--to", "fp8", "--url", server.url
    assert command(tmp_path, *line).returncode == 0 and server.metric("quantwire_calls_total") > before
    assert (again := command(tmp_path, *line)).returncode == 1 and again.stderr.startswith("quantwire: out exists")


def test_apply_points_to_convert(server, tmp_path):
    arguments = "-o", "out.safetensors", "--column", "*.weight", "--url", server.url
    shard, folder = (
        command(tmp_path, "apply", "scale", each, *arguments) for each in (FLOATS / "model.safetensors", FLOATS)
    )
    assert (shard.returncode, folder.returncode) == (0, 1)
    assert "quantwire convert" in shard.stderr and "quantwire convert" in folder.stderr
