# Compose mounts this folder unless PIPELINES_DIR names another. The server reads pipelines.yaml from it.
#
# embed_int8:
#   tensors: model.safetensors
#   input: {dtype: float32, shape: [-1, 384]}
#   steps:
#     - {op: layer_norm, weight: ln.weight, bias: ln.bias}
#     - {op: dynamic_quantize, dtype: int8}
