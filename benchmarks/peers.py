"""Each sample call as a torch user would write it. These serve as eager torch and, compiled, as `torch.compile`."""

import json

import torch
import torch.nn.functional as F

from quantwire_protocol.call import combine
from quantwire_protocol.dtypes import BITS

E4M3 = torch.float8_e4m3fn


def typed(data, spec):
    """Bytes as a torch tensor. 4-bit values stay packed, two to a uint8, and e8m0 stays uint8 too."""
    if BITS[spec.dtype] == 4 or spec.dtype == "float8_e8m0fnu":
        return data[: spec.nbytes].view(*spec.shape[:-1], -1)
    return data[: spec.nbytes].view(getattr(torch, spec.dtype)).view(spec.shape)


def _blocks(x, rows, columns):
    """[R, C] as [R / rows, rows, C / columns, columns], padded with zeros where the blocks do not fit."""
    rows, columns = min(rows, x.shape[0]), min(columns, x.shape[1])
    if x.shape[0] % rows or x.shape[1] % columns:
        x = F.pad(x, (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))
    return x.view(-1, rows, x.shape[1] // columns, columns)


def _unblock(blocks, shape):
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def _nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def _times_blocks(values, scale, block_size, dtype):
    return _unblock(_blocks(values, *block_size) * scale.float()[:, None, :, None], values.shape).to(dtype)


def _int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def _dynamic_rows(x):
    x = x.float()
    scale = x.abs().amax(-1, keepdim=True) / 127
    return _int8(x / scale), scale


def _dynamic_blocks(x, block_size, most):
    blocks = _blocks(x.float(), *block_size)
    scale = blocks.abs().amax((1, 3), keepdim=True) / most
    return _unblock(blocks / scale, x.shape), scale[:, 0, :, 0]


def _dynamic_int4(x, **_):
    values, scale = _dynamic_blocks(x, (1, 32), 7)
    codes = values.round().clamp(-8, 7).to(torch.int8).view(torch.uint8) & 15
    return codes[:, 0::2] | codes[:, 1::2] << 4, scale


def _dynamic_e4m3(x, block_size, **_):
    values, scale = _dynamic_blocks(x, block_size, 448)
    return values.clamp(-448, 448).to(E4M3), scale


def _dynamic_tensor(x, **_):
    x = x.float()
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = (high - low) / 255
    zero_point = (-low / scale).round()
    return ((x / scale).round() + zero_point).clamp(0, 255).to(torch.uint8), scale, zero_point.to(torch.uint8)


def _mxfp4(x, scale, block_size, out_dtype):
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], device=x.device)
    powers = torch.exp2(scale.float() - 127)
    return _times_blocks(table[_nibbles(x).int()], powers, block_size, out_dtype)


def _int4(x, scale, block_size, out_dtype):
    return _times_blocks(((_nibbles(x) ^ 8).view(torch.int8) - 8).float(), scale, block_size, out_dtype)


def _chain(x, steps):
    dequantize, per_channel, norm, _ = steps
    x = x.float() / dequantize["scale"] * per_channel["scales"]
    return _dynamic_rows(F.layer_norm(x, x.shape[-1:], norm["weight"].float(), norm["bias"].float()))


EAGER = {
    "scale": lambda x, scale, bias: x * scale + bias,
    "per_channel_scale": lambda x, scales: x * scales,
    "dequantize": lambda x, scale, out_dtype: (x.float() / scale).to(out_dtype),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    "rms_norm": lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-5),
    "l2_normalize": lambda x: F.normalize(x, dim=-1),
    "quantize_linear int8": lambda x, scale: _int8(x.float() / scale),
    "quantize_linear e4m3": lambda x, scale, dtype: (x.float() / scale).clamp(-448, 448).to(E4M3),
    "dequantize_linear int8 rows": lambda x, scale, out_dtype: (x * scale).to(out_dtype),
    "dequantize_linear e4m3 128x128": lambda x, scale, block_size, out_dtype: _times_blocks(
        x.float(), scale, block_size, out_dtype
    ),
    "dequantize_linear mxfp4": _mxfp4,
    "dequantize_linear int4 128": _int4,
    "dynamic_quantize int8 rows": _dynamic_rows,
    "dynamic_quantize int4 32": _dynamic_int4,
    "dynamic_quantize e4m3 128x128": _dynamic_e4m3,
    "dynamic_quantize uint8 tensor": _dynamic_tensor,
    "fused chain": _chain,
}


def torch_arguments(call, tensors):
    """A call's arguments for its function here, given its tensors by path."""
    arguments = combine(call.op, json.loads(call.arguments), tensors)
    if "out_dtype" in arguments:
        arguments["out_dtype"] = getattr(torch, arguments["out_dtype"])
    return arguments


def compiled(label):
    torch.compiler.reset()  # Otherwise shapes pile up on one function until it falls back to eager.
    return torch.compile(EAGER[label], dynamic=False, fullgraph=True)


def require_agreement(name, found, expected):
    """A peer's y must be ours, give or take its own rounding. One wrong answer ends the run."""
    found = torch.as_tensor(found[0] if isinstance(found, tuple | list) else found).reshape(expected.shape)
    got, want = (each.flatten()[: 1 << 20].float() for each in (found, expected))
    step = 1 if not expected.is_floating_point() else 0.02 + want.abs() * (0.13 if expected.itemsize == 1 else 0.02)
    if found.dtype != expected.dtype or ((got - want).abs() <= step).float().mean() < 0.99:
        raise AssertionError(f"{name} gives a wrong answer")
