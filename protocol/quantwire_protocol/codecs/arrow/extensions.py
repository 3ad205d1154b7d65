"""Arrow extension types, whether this process has registered them or sees only their field metadata."""

import json
from typing import Any, NamedTuple

import pyarrow as pa

from quantwire_protocol.errors import ArgumentError, MalformedError, show
from quantwire_protocol.tensor import Shape, Spec

_NAME_KEY, _METADATA_KEY = b"ARROW:extension:name", b"ARROW:extension:metadata"
_RAY_TENSORS = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")
LANCE_BFLOAT16 = b"lance.bfloat16"


def storage_type(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def storage(array: Any) -> Any:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def name_of(field: pa.Field) -> bytes | None:
    if isinstance(field.type, pa.BaseExtensionType):
        return str(field.type.extension_name).encode()
    return (field.metadata or {}).get(_NAME_KEY)


def _metadata_of(field: pa.Field) -> bytes:
    if isinstance(field.type, pa.ExtensionType):
        return bytes(field.type.__arrow_ext_serialize__())
    return bytes((field.metadata or {}).get(_METADATA_KEY, b""))


def with_metadata(field: pa.Field, changes: dict[bytes, bytes | None]) -> pa.Field:
    """None removes a key."""
    metadata = {key: value for key, value in ((field.metadata or {}) | changes).items() if value is not None}
    return field.with_metadata(metadata) if metadata else field.remove_metadata()


def retyped(field: pa.Field, kind: Any) -> pa.Field:
    """What an extension said of the old type need not hold for the new one."""
    return with_metadata(field.with_type(kind), {_NAME_KEY: None, _METADATA_KEY: None})


class FlatTensors(NamedTuple):
    """A column whose rows are flat lists, and whose type says what shape they have."""

    field: pa.Field
    shape: Shape
    permutation: list[int] | None = None

    @classmethod
    def of(cls, field: pa.Field, is_flat_list: bool) -> "FlatTensors | None":
        if isinstance(field.type, pa.FixedShapeTensorType):
            return cls(field, tuple(field.type.shape), field.type.permutation)
        name, metadata = name_of(field), _metadata_of(field)
        if not (name and metadata and is_flat_list):
            return None
        try:
            if name in _RAY_TENSORS:
                return cls(field, Spec.parse("uint8", json.loads(metadata)).shape)
        except (ValueError, RecursionError, MalformedError):
            pass  # Ray may also pickle it.
        raise ArgumentError(
            f"column {show(field.name)} has the extension type {show(name.decode(errors='replace'))}, whose rows "
            "may have a shape that Quantwire cannot read; cast it to fixed_shape_tensor or to plain lists"
        )

    def like(self, field: pa.Field, lists: pa.Array, shape: Shape, *, same_axes: bool) -> tuple[pa.Field, pa.Array]:
        """A field and its flat lists, as tensors of `shape` in this column's form."""
        kind = self.field.type
        if isinstance(kind, pa.FixedShapeTensorType):
            axes = {"dim_names": kind.dim_names, "permutation": kind.permutation} if same_axes else {}
            kind = pa.fixed_shape_tensor(lists.type.value_type, shape, **axes)
        elif isinstance(kind, pa.ExtensionType):
            kind = kind.__arrow_ext_deserialize__(lists.type, json.dumps(shape).encode())
        else:
            tags = {_NAME_KEY: name_of(self.field), _METADATA_KEY: json.dumps(shape).encode()}
            return with_metadata(field, tags), lists
        return field.with_type(kind), pa.ExtensionArray.from_storage(kind, lists.view(kind.storage_type))
