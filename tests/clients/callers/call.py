import json
import sys

from generated import Client, models
from generated.api.ops import chain, scale
from generated.api.pipelines import pipeline_embed_int8

client = Client(sys.argv[1])
tensor = models.InputType0(dtype=models.DType.FLOAT16, values=[1, 2])
steps = [
    models.LayerNormStep.from_dict({"op": "layer_norm"}),
    models.QuantizeLinearStep.from_dict({"op": "quantize_linear", "scale": 0.001}),
]
results = [
    scale.sync(client=client, body=models.Scale(x=[1, 2], scale=2)).y.values,
    scale.sync(client=client, body=models.Scale(x=tensor, scale=3)).y.values,
    chain.sync(client=client, body=models.Chain(x=[[1, 2]], steps=steps)).y.values,
    pipeline_embed_int8.sync(client=client, body=models.PipelineCall(x=[[1] * 384])).y.shape[1],
]
print(json.dumps(results))
