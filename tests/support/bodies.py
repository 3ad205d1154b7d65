"""Request bodies built by hand, without the SDK."""

import base64
import json

import pyarrow as pa

BINARY = {"Content-Type": "application/x-quantwire"}
ARROW = {"Content-Type": "application/vnd.apache.arrow.stream"}


def encoded(array):
    return {"dtype": str(array.dtype), "shape": list(array.shape), "data": base64.b64encode(array.tobytes()).decode()}


def framed(document, payload=b""):
    text = json.dumps(document).encode()
    return len(text).to_bytes(8, "little") + text + payload


def binary_body(x, **arguments):
    return framed({"x": {"dtype": str(x.dtype), "shape": list(x.shape), "offset": 0}, **arguments}, x.tobytes())


def batch_body(items, padding=64, **arguments):
    nodes, payload = [], bytearray()
    for item in items:
        nodes.append({})
        for path, array in item.items():
            payload += bytes(-len(payload) % padding)
            nodes[-1][path] = {"dtype": str(array.dtype), "shape": list(array.shape), "offset": len(payload)}
            payload += array.tobytes()
    return framed({"batch": nodes, **arguments}, bytes(payload))


def unframed(body):
    size = int.from_bytes(body[:8], "little")
    return json.loads(body[8 : 8 + size]), body[8 + size :]


def inference_body(x, datatype="FP32", **parameters):
    entry = {"name": "x", "datatype": datatype, "shape": list(x.shape), "parameters": {"binary_data_size": x.nbytes}}
    text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True, **parameters}}).encode()
    return text + x.tobytes(), {"Inference-Header-Content-Length": str(len(text))}


def arrow_body(table, new=pa.ipc.new_stream, compression=None):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        for batch in table.to_batches():
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def fixed_lists(matrix):
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


def http_head(path, length, headers=BINARY):
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: test",
        f"Content-Length: {length}",
        *(f"{k}: {v}" for k, v in headers.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode()
