"""The model for NVIDIA Triton server's Python backend."""

import os
import sys

sys.path[:0] = os.environ["MODEL_PATH"].split(os.pathsep)

import triton_python_backend_utils as backend

from benchmarks.rivals import layer_norm


class TritonPythonModel:
    def execute(self, requests):
        results = (layer_norm(backend.get_input_tensor_by_name(request, "x").as_numpy()) for request in requests)
        return [backend.InferenceResponse([backend.Tensor("y", y)]) for y in results]
