"""How checkpoints store a Linear layer's weight, which is `[out, in]`.

An element type, a packing and a scale rule are three things. A format is a name for one choice of each.
"""

from enum import StrEnum, auto
from math import prod
from typing import Literal, NamedTuple, get_args

from quantwire_protocol.dtypes import BITS
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import MAIN_OUTPUT, WHOLE, Blocks, Shape, Spec

OUT, IN = range(2)
"""A weight's axes."""

FloatFormat = Literal["bfloat16", "float16", "float32"]
WrittenFormat = Literal["fp8", "fp8-block", "w8a8", "w8a16", "w4a16", "w4a16-asym", "nvfp4", "mxfp4"]
ReadFormat = Literal[
    WrittenFormat, "modelopt-nvfp4", "gpt-oss", "gptq", "gptq-v2", "awq", "bnb-4bit", "bnb-nested", "bnb-int8"
]
TargetFormat = Literal[FloatFormat, WrittenFormat]
FLOAT_FORMATS: tuple[str, ...] = get_args(FloatFormat)


class Order(StrEnum):
    """Where neighbours lie within a word."""

    LOW_FIRST = auto()
    HIGH_FIRST = auto()
    EVENS_FIRST = auto()
    """From the low end: 0, 2, 4, 6, 1, 3, 5, 7."""


class Packing(NamedTuple):
    """Elements share words of `container` along an axis. A short last word is padded with zero bits."""

    container: str
    axis: int = IN
    order: Order = Order.LOW_FIRST

    def per_word(self, element: str) -> int:
        return BITS[self.container] // BITS[element]

    def words(self, element: str, shape: Shape) -> Spec:
        sizes = [-(-size // self.per_word(element)) if axis == self.axis else size for axis, size in enumerate(shape)]
        return Spec(self.container, tuple(sizes))


class ScaleRule(StrEnum):
    """How a block's scale follows from its values."""

    PEAK = auto()
    """The largest magnitude meets the end of the element's range."""
    RANGE = auto()
    """With a zero point, so that the least and the greatest value meet the two ends."""
    POWER_OF_TWO = auto()
    SEARCH = auto()
    """Of the scale codes near PEAK's, the one that changes the block least."""


class WeightFormat(NamedTuple):
    """A weight is `(element - zero_point) * scale * factor`, with a scale and a zero point for each block."""

    element: str
    packing: Packing | None = None
    blocks: Blocks = (1, WHOLE)
    rule: ScaleRule = ScaleRule.PEAK
    scale_dtype: str | None = None
    """Unless it is the weight's own."""
    offset: int = 0
    """The zero point, where none is stored."""
    zero_point: Packing | None = None
    is_zero_point_less_one: bool = False
    global_scale: Literal["divides", "multiplies"] | None = None
    factor: float = 1
    has_table: bool = False
    """Each element is an index into a table of values."""
    is_flat: bool = False
    """Blocks and words run on from one row into the next."""
    is_transposed: bool = False
    """The elements, the scales and the zero points are stored with their axes exchanged."""
    transposes_result: bool = False

    @property
    def has_fixed_blocks(self) -> bool:
        return self.scale_dtype is not None

    @property
    def scale_dtypes(self) -> tuple[str, ...]:
        """Those that a stored scale may have."""
        return (self.scale_dtype, "uint8") if self.scale_dtype else (*FLOAT_FORMATS, "float8_e8m0fnu")

    @property
    def width_multiple(self) -> int:
        """Of a weight that is written."""
        if self.has_fixed_blocks:
            return self.blocks[IN] or 1
        return self.packing.per_word(self.element) if self.packing else 1

    def elements(self, shape: Shape) -> Spec:
        """Before any transposing."""
        return self.packing.words(self.element, shape) if self.packing else Spec(self.element, shape)

    def stored(self, weight: Spec, blocks: Blocks) -> dict[str, Spec]:
        """The tensors that stand for a weight, by the names of `encode_weight`'s outputs."""
        shape = (1, prod(weight.shape)) if self.is_flat else weight.shape
        counts = tuple(1 if block is WHOLE else -(-size // block) for size, block in zip(shape, blocks, strict=True))
        scale_dtype = "uint8" if self.scale_dtype == "float8_e8m0fnu" else self.scale_dtype or weight.dtype
        stored = {MAIN_OUTPUT: self.elements(shape), "scale": Spec(scale_dtype, counts)}
        if self.zero_point:
            stored["zero_point"] = self.zero_point.words(self.element, counts)
        return {
            name: Spec(dtype, sizes[::-1] if self.is_transposed else sizes) for name, (dtype, sizes) in stored.items()
        }


def require_stored(name: str, found: Spec, dtypes: tuple[str, ...], shape: Shape) -> None:
    """It may have more or fewer axes of one."""
    if found.dtype not in dtypes or [size for size in found.shape if size != 1] != [
        size for size in shape if size != 1
    ]:
        raise ArgumentError(f"{name} is {found}; expected {' or '.join(dtypes)} {list(shape)}")


_WORDS, _BYTES, _WORDS_DOWN = Packing("int32"), Packing("uint8"), Packing("int32", OUT)
_AWQ_WORDS = Packing("int32", OUT, Order.EVENS_FIRST)
_NVFP4 = WeightFormat("float4_e2m1fn", _BYTES, (1, 16), ScaleRule.SEARCH, "float8_e4m3fn", global_scale="divides")
_MXFP4 = WeightFormat("float4_e2m1fn", _BYTES, (1, 32), ScaleRule.POWER_OF_TWO, "float8_e8m0fnu")
_GPTQ = WeightFormat("uint4", _WORDS, (1, 128), zero_point=_WORDS_DOWN, is_transposed=True)

FORMATS: dict[str, WeightFormat] = {
    "fp8": WeightFormat("float8_e4m3fn"),
    "fp8-block": WeightFormat("float8_e4m3fn", blocks=(128, 128)),
    "w8a8": WeightFormat("int8"),
    "w8a16": WeightFormat("uint8", _WORDS, offset=128),
    "w4a16": WeightFormat("uint4", _WORDS, (1, 128), offset=8),
    "w4a16-asym": WeightFormat("uint4", _WORDS, (1, 128), ScaleRule.RANGE, zero_point=_WORDS_DOWN),
    "nvfp4": _NVFP4,
    "mxfp4": _MXFP4,
    "modelopt-nvfp4": _NVFP4._replace(global_scale="multiplies"),
    "gpt-oss": _MXFP4._replace(transposes_result=True),
    "gptq": _GPTQ._replace(is_zero_point_less_one=True),
    "gptq-v2": _GPTQ,
    "awq": _GPTQ._replace(packing=_AWQ_WORDS, zero_point=_AWQ_WORDS),
    "bnb-4bit": WeightFormat("uint4", Packing("uint8", IN, Order.HIGH_FIRST), (1, 64), has_table=True, is_flat=True),
    "bnb-nested": WeightFormat("uint8", blocks=(1, 256), has_table=True, is_flat=True),
    "bnb-int8": WeightFormat("int8", factor=1 / 127),
}
