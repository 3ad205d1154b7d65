"""FastAPI as most people would write it: pydantic and base64."""

import base64

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.rivals import layer_norm

app = FastAPI()


class Tensor(BaseModel):
    shape: list[int]
    data: str


@app.post("/layer_norm")
async def run(x: Tensor) -> Tensor:
    y = layer_norm(np.frombuffer(base64.b64decode(x.data), np.float32))
    return Tensor(shape=x.shape, data=base64.b64encode(y).decode())
