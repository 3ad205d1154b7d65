"""Tensors on the card, and copies to and from it. They are CPU tensors that behave as CUDA ones do."""

import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.card import streams
from tests.card.panel import panel

DEVICE = torch.device("cuda:0")
POISON = 0xFF
pinned = {}
"""The sizes of page-locked host memory, by address."""

_allocations = weakref.WeakValueDictionary()
_as_host = torch._C.DisableTorchFunctionSubclass
_empty, _to = torch.empty, torch.Tensor.to
# These need no values, so they do not run the stream's queue.
_DESCRIBING = {
    *("__get__", "__len__", "as_strided", "detach", "dim", "element_size", "is_contiguous", "is_neg"),
    *("is_floating_point", "numel", "resolve_neg", "size", "stride", "untyped_storage", "view"),
}
_READING = {"__bool__", "__float__", "__int__", "item", "tolist"}


def allocations_at(addresses):
    """The live allocations that these addresses point into, as bytes."""
    return [
        _empty(0, dtype=torch.uint8).set_(storage).numpy()
        for storage in filter(None, (each() for each in _allocations.valuerefs()))
        if any(0 <= address - storage.data_ptr() < storage.nbytes() for address in addresses)
    ]


def is_pinned(tensor):
    return any(0 <= tensor.data_ptr() - start <= size - tensor.nbytes for start, size in list(pinned.items()))


def _adopt(tensor):
    if isinstance(tensor, CardTensor):
        return tensor
    storage = tensor.untyped_storage()
    _allocations[storage.data_ptr()] = storage
    return tensor.as_subclass(CardTensor)


def _copy(target, source, non_blocking=False):
    stream, size = streams.current.stream, target.nbytes
    is_upload, is_download = not isinstance(source, CardTensor), not isinstance(target, CardTensor)
    panel.uploads += is_upload
    panel.downloads += is_download
    if is_upload and not panel.is_free and not is_pinned(source):
        source = source.clone()  # The driver has read pageable memory by the time that it returns.

    def run():
        with _as_host():
            torch.Tensor.copy_(target, source)

    stream.enqueue(run, lambda: not 0 < panel.stalls_from_bytes <= size)
    if (is_upload or is_download) and (not non_blocking or (is_download and not is_pinned(target))):
        stream.synchronize()
    return target


class CardTensor(torch.Tensor):
    device, is_cuda, is_cpu = DEVICE, True, False

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def cpu(self):
        return _copy(_empty(self.shape, dtype=self.dtype), self)

    def data_ptr(self):
        with _as_host():
            return super().data_ptr()

    def zero_(self):
        def run():
            with _as_host():
                torch.Tensor.zero_(self)

        streams.current.stream.enqueue(run)
        return self

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        with _as_host():
            if name == "copy_":
                return _copy(*args, **kwargs)
            if name == "__getitem__" and isinstance(args[1], slice):
                return function(*args).as_subclass(CardTensor)
            if name not in _DESCRIBING and not (name == "contiguous" and args[0].is_contiguous()):
                if any(type(each) is torch.Tensor and each.dim() for each in tree_leaves((args, kwargs))):
                    raise RuntimeError(f"{name} expected all tensors to be on the same device")
                streams.current.stream.finish()
            if name in _READING:
                panel.downloads += 1
                panel.synchronisations += 1
            return tree_map_only(torch.Tensor, _adopt, function(*args, **kwargs))


def _is_card(device):
    return device is not None and torch.device(device).type == "cuda"


def creating(function):
    """One of torch's functions that make a tensor, taught to make it on the card."""

    def create(*args, **kwargs):
        if not _is_card(kwargs.get("device")):
            return function(*args, **kwargs)
        streams.require_alive()
        if panel.is_full:
            raise torch.OutOfMemoryError("CUDA out of memory")
        tensor = function(*args, **kwargs | {"device": "cpu"})
        if function is _empty and not panel.is_free:
            tensor.untyped_storage().fill_(POISON)
        return _adopt(tensor)

    return create


def to(tensor, *args, **kwargs):
    """`Tensor.to`."""
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and _is_card(device) != tensor.is_cuda:
        tensor = _copy(creating(_empty)(tensor.shape, dtype=tensor.dtype, device=device), tensor)
    return tensor if dtype is None else _to(tensor, dtype)
