"""Checkpoint folders to test on."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

SAMPLES = Path(__file__).parent / "samples"
QUANTIZED_SAMPLES = sorted(path.parent.name for path in SAMPLES.glob("*/expected.safetensors"))
FLOATS = SAMPLES / "ct_source"
DOWN = "model.layers.0.mlp.down_proj"
WRITTEN = ["fp8", "fp8-block", "w8a8", "w8a16", "w4a16", "w4a16-asym", "nvfp4", "mxfp4"]


def tensors_of(folder):
    """By way of its index, if it has one."""
    if not (index := folder / "model.safetensors.index.json").exists():
        return load_file(folder / "model.safetensors")
    places = json.loads(index.read_text())["weight_map"]
    shards = {shard: load_file(folder / shard) for shard in set(places.values())}
    assert sum(map(len, shards.values())) == len(places)
    return {name: shards[shard][name] for name, shard in places.items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def write(folder, tensors, config, shards=1):
    """Neighbouring names go to different shards, which parts every weight from its scale."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    places = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(sorted(tensors))}
    for shard in set(places.values()):
        save_file({name: each for name, each in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def changed(sample, folder, tensors=(), settings=(), shards=1, **config):
    """A copy of a sample. A tensor of None is removed, and `settings` go into `quantization_config`."""
    config = config_of(SAMPLES / sample) | config
    if settings:
        config["quantization_config"] = config.get("quantization_config", {}) | settings
    kept = {name: each for name, each in (tensors_of(SAMPLES / sample) | dict(tensors)).items() if each is not None}
    return write(folder, kept, config, shards)


def as_in_the_hub_cache(folder):
    (blobs := folder.parent / "blobs").mkdir()
    for index, path in enumerate(list(folder.iterdir())):
        shutil.move(path, blobs / str(index))
        path.symlink_to(Path("..", "blobs", str(index)))
    return folder
