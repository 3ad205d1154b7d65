"""llm-compressor and compressed-tensors as a command: SOURCE TARGET FORMAT [GROUP]. It runs in their environment."""

import sys

SCHEMES = {
    "fp8": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "w8a8": "W8A8",
    "w8a16": "W8A16",
    "w4a16": "W4A16",
    "w4a16-asym": "W4A16_ASYM",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}
IGNORE = ["lm_head", "model.embed_tokens"]


def quantize(source, target, format, group=None):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import model_free_ptq

    scheme = preset_name_to_scheme(SCHEMES[format], ["Linear"])
    if format == "w8a16":  # Its preset has groups.
        scheme.weights = scheme.weights.model_copy(update={"strategy": "channel", "group_size": None})
    elif group and format.startswith("w4"):
        scheme.weights = scheme.weights.model_copy(update={"group_size": int(group)})
    if group and format == "fp8-block":  # As Quantwire does, since the forward pass fails on short blocks.
        scheme.input_activations = None
    model_free_ptq(source, target, scheme, ignore=IGNORE, device="cpu")


def dequantize(source, target):
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint

    convert_checkpoint(source, target, CompressedTensorsDequantizer(source, ignore=[*IGNORE, "re:.*norm"]))


if __name__ == "__main__":
    source, target, format, *group = sys.argv[1:]
    dequantize(source, target) if format == "bfloat16" else quantize(source, target, format, *group)
