"""SmolLM2 in each format, from `quantwire convert` and from llm-compressor, as transformers loads and runs it."""

import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.checkpoints import command, install_peer
from benchmarks.rivals.llm_compressor import SCHEMES
from benchmarks.timing import save

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, TOKENS = 16, 512
GROUP = "64"  # The largest that divides its widths.


def judge(folder, windows, original):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        loss = torch.stack([model(window[None], labels=window[None]).loss for window in windows]).mean()
    found = model.state_dict()  # The first forward pass has decoded it.
    change = sum((found[name].double() - weight).square().sum() for name, weight in original.items())
    error = (change / sum(weight.square().sum() for weight in original.values())).sqrt()
    size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    return {"megabytes": size / 1e6, "error": error.item(), "perplexity": loss.exp().item()}


def main():
    install_peer()
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, TOKENS, len(tokens) // WINDOWS)[:WINDOWS]
    weights = AutoModelForCausalLM.from_pretrained(source).state_dict()
    original = {name: weight.double() for name, weight in weights.items() if name.endswith("_proj.weight")}
    rows = [{"format": "bfloat16", "quantwire": judge(source, windows, original)}]
    for format, *flags in [*([each] for each in SCHEMES), ["w4a16", "--signed-scales"]]:
        rows.append({"format": " ".join([format, *flags])})
        for who, more in {"quantwire": flags, **({} if flags else {"peer": [GROUP]})}.items():
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run(
                    command(who, source, target := Path(folder, "model"), format, *more),
                    check=True,
                    capture_output=True,
                )
                rows[-1][who] = judge(target, windows, original)
        print(rows[-1], flush=True)
    save("checkpoint_quality", {"formats": rows})


if __name__ == "__main__":
    main()
