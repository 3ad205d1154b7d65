"""mosec, with raw bytes and a worker for each core."""

import os

import mosec
import numpy as np

from benchmarks.rivals import layer_norm


class LayerNorm(mosec.Worker):
    def deserialize(self, data):
        return np.frombuffer(data, np.float32)

    def forward(self, data):
        return layer_norm(data)

    def serialize(self, data):
        return data.tobytes()


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(LayerNorm, num=os.cpu_count())
    server.run()
