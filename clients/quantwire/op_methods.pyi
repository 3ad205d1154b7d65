# Written by `make generate` from the ops' models. Do not edit.
# ruff: noqa: E501
# mypy: disable-error-code="overload-overlap"
# fmt: off
from abc import ABCMeta
from collections.abc import Sequence
from typing import Any, Literal, overload

from quantwire.hints import Array, DTypeObject, Later, Number, Step, SupportsArray, Torch, Values
from quantwire.methods import Methods
from quantwire_protocol.dtypes import DType, Float, Quantized
from quantwire_protocol.weights import FloatFormat, ReadFormat, TargetFormat

class OpMethods(Methods[Any, dict[str, Any], list[dict[str, Any]]], metaclass=ABCMeta):
    @overload
    def scale(self, x: Torch, scale: Number = ..., bias: Number = ..., *, bias_after_scale: bool = ..., truncate: bool = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """`x * scale + bias`, or `(x + bias) * scale`.

        Args:
            x: Floats or integers. With out_dtype, also narrow floats.
            scale: The factor. By default 1.
            bias: What is added. By default 0.
            bias_after_scale: Whether to multiply first. By default true.
            truncate: For integer x: casts scale and bias toward zero, as Paddle does. By default false.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def scale(self, x: Values, scale: Number = ..., bias: Number = ..., *, bias_after_scale: bool = ..., truncate: bool = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def per_channel_scale(self, x: Torch, scales: Values, axis: int = ..., *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """`x * scales` along an axis.

        Args:
            x: Floats. With out_dtype, also integers and narrow floats.
            scales: 1-D floats, one for each position along axis.
            axis: The axis of the channels. By default -1.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def per_channel_scale(self, x: Values, scales: Values, axis: int = ..., *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def dequantize(self, x: Torch, scale: Number | None = ..., shift: Number = ..., *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """`(x - shift) / scale`, as in Paddle and oneDNN.

        Args:
            x: int8, uint8 or bfloat16.
            scale: The number to divide by. Only bfloat16 x may go without.
            shift: What is subtracted first. By default 0.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def dequantize(self, x: Values, scale: Number | None = ..., shift: Number = ..., *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def cast(self, x: Torch, out_dtype: Float | DTypeObject, *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """x in another float dtype, rounded once.

        Args:
            x: Floats, integers or narrow floats.
            out_dtype: The dtype of y.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def cast(self, x: Values, out_dtype: Float | DTypeObject, *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def layer_norm(self, x: Torch, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: Literal[False] = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """Zero mean and unit variance over the trailing axes, then `* weight + bias`.

        Args:
            x: Floats. With out_dtype, also integers and narrow floats.
            weight: Floats to multiply by, flat or broadcast to the normalised axes.
            bias: Floats to add last, shaped as weight may be.
            begin_norm_axis: The first of the axes that are normalised together. By default -1.
            epsilon: What is added under the root. By default 1e-05.
            return_stats: Whether to return mean and variance too. By default false.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            Those of (y, mean, variance) that the arguments call for, as the kind of array that x is.
        """
    @overload
    def layer_norm(self, x: Values, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: Literal[False] = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def layer_norm(self, x: Torch, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: Literal[True], x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Torch, Torch, Torch]: ...
    @overload
    def layer_norm(self, x: Values, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: Literal[True], x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Array, Array, Array]: ...
    @overload
    def layer_norm(self, x: Values, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: bool = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Any: ...
    @overload
    def rms_norm(self, x: Torch, weight: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """Unit root mean square over the trailing axes, then `* weight`: ONNX RMSNormalization.

        Args:
            x: Floats. With out_dtype, also integers and narrow floats.
            weight: Floats to multiply by, flat or broadcast to the normalised axes.
            begin_norm_axis: The first of the axes that are normalised together. By default -1.
            epsilon: What is added under the root. By default 1e-05.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def rms_norm(self, x: Values, weight: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def l2_normalize(self, x: Torch, *, epsilon: Number = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """`x / max(norm(x), epsilon)` over the last axis.

        Args:
            x: Floats. With out_dtype, also integers and narrow floats.
            epsilon: The least length to divide by. By default 1e-12.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def l2_normalize(self, x: Values, *, epsilon: Number = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def quantize_linear(self, x: Torch, scale: Values, zero_point: Values | None = ..., *, axis: int | None = ..., block_size: int | Sequence[int] | None = ..., dtype: Quantized | DTypeObject | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """`saturate(round(x / scale) + zero_point)`: ONNX QuantizeLinear.

        Args:
            x: Floats or int32.
            scale: The size of one step: a number, 1-D along axis, or of the rank of x.
            zero_point: The code that stands for zero, in any form that scale may have.
            axis: Where a 1-D scale, or the blocks, run.
            block_size: Elements that share a scale along axis, or a list for the trailing axes.
            dtype: The dtype of y: that of a zero_point tensor if left out, or else int8.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def quantize_linear(self, x: Values, scale: Values, zero_point: Values | None = ..., *, axis: int | None = ..., block_size: int | Sequence[int] | None = ..., dtype: Quantized | DTypeObject | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def dequantize_linear(self, x: Torch, scale: Values, zero_point: Values | None = ..., *, axis: int | None = ..., block_size: int | Sequence[int] | None = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., scale_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """`(x - zero_point) * scale`: ONNX DequantizeLinear.

        Args:
            x: Integers of 4, 8 or 16 bits, int32 or narrow floats.
            scale: The size of one step: a number, 1-D along axis, or of the rank of x.
            zero_point: The code that stands for zero, in any form that scale may have.
            axis: Where a 1-D scale, or the blocks, run.
            block_size: Elements that share a scale along axis, or a list for the trailing axes.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            scale_dtype: What scale holds if it is raw storage, such as float8_e8m0fnu in uint8.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def dequantize_linear(self, x: Values, scale: Values, zero_point: Values | None = ..., *, axis: int | None = ..., block_size: int | Sequence[int] | None = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., scale_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def dynamic_quantize(self, x: Torch, dtype: Literal['int16', 'int8', 'int4', 'float8_e4m3fn', 'float8_e5m2', 'float4_e2m1fn'] = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: Literal[True] | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Torch, Torch]:
        """Finds a scale for each row, each block or the whole tensor, then quantizes.

        Args:
            x: Floats or int32.
            dtype: The dtype of y. By default "int8".
            block_size: Elements of a row that share a scale, or a list for the trailing axes.
            per_tensor: Whether one scale serves all of x. By default false.
            symmetric: If false, as for unsigned dtypes, it finds a zero_point too.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            Those of (y, scale, zero_point) that the arguments call for, as the kind of array that x is.
        """
    @overload
    def dynamic_quantize(self, x: Values, dtype: Literal['int16', 'int8', 'int4', 'float8_e4m3fn', 'float8_e5m2', 'float4_e2m1fn'] = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: Literal[True] | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Array, Array]: ...
    @overload
    def dynamic_quantize(self, x: Torch, dtype: Quantized | DTypeObject = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: Literal[False], x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Torch, Torch, Torch]: ...
    @overload
    def dynamic_quantize(self, x: Values, dtype: Quantized | DTypeObject = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: Literal[False], x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Array, Array, Array]: ...
    @overload
    def dynamic_quantize(self, x: Torch, dtype: Literal['uint16', 'uint8', 'uint4'], *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: bool | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Torch, Torch, Torch]: ...
    @overload
    def dynamic_quantize(self, x: Values, dtype: Literal['uint16', 'uint8', 'uint4'], *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: bool | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Array, Array, Array]: ...
    @overload
    def dynamic_quantize(self, x: Values, dtype: Quantized | DTypeObject = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: bool | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Any: ...
    @overload
    def truncate_dim(self, x: Torch, size: int, *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """The first `size` elements of the last axis, as Matryoshka embeddings allow.

        Args:
            x: Any dtype; float8_e5m2 needs out_dtype.
            size: How much of the last axis to keep.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def truncate_dim(self, x: Values, size: int, *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def stats(self, x: Torch, axis: int = ..., *, per_tensor: bool = ..., x_dtype: DType | DTypeObject | None = ...) -> tuple[Torch, Torch, Torch, Torch]:
        """The least value, the greatest, the mean and the biased variance, for each position along an axis.

        Args:
            x: Floats, integers or narrow floats.
            axis: The axis that is kept. By default -1.
            per_tensor: Whether to reduce over all of x. By default false.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.

        Returns:
            Those of (min, max, mean, variance) that the arguments call for, as the kind of array that x is.
        """
    @overload
    def stats(self, x: Values, axis: int = ..., *, per_tensor: bool = ..., x_dtype: DType | DTypeObject | None = ...) -> tuple[Array, Array, Array, Array]: ...
    @overload
    def quantize_range(self, x: Torch, min: Values, max: Values, dtype: Literal['int8', 'uint8'] = ..., *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """`clamp(floor((x - min) / step), 0, 255)`, less 128 for int8, as in sentence-transformers.

        Args:
            x: Floats.
            min: The low end of the range: a number, or 1-D along the last axis.
            max: The high end, likewise.
            dtype: The dtype of y. By default "int8".
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def quantize_range(self, x: Values, min: Values, max: Values, dtype: Literal['int8', 'uint8'] = ..., *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def dequantize_range(self, x: Torch, min: Values, max: Values, *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """The middle of each code's bucket: `min + (code + 0.5) * step`.

        Args:
            x: int8 or uint8.
            min: The low end of the range: a number, or 1-D along the last axis.
            max: The high end, likewise.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def dequantize_range(self, x: Values, min: Values, max: Values, *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def binarize(self, x: Torch, threshold: Values | None = ..., *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """One bit for `x > threshold`, eight to a uint8 along the last axis, the first in the top bit.

        Args:
            x: Floats, integers or narrow floats.
            threshold: A number, or 1-D along the last axis. By default 0.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def binarize(self, x: Values, threshold: Values | None = ..., *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    @overload
    def encode_weight(self, x: Torch, format: FloatFormat, *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Torch, Torch, Torch]:
        """A weight `[out, in]` as a checkpoint stores it, with what that does to each row.

        Args:
            x: A matrix of float32, float16 or bfloat16.
            format: A float dtype, or a format of compressed-tensors.
            block_size: A group's size, or [rows, columns], if not the format's usual one.
            global_scale: For NVFP4: the scale of the scales.
            signed_scales: For w4a16: whether a scale takes the sign of its extreme. By default false.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            Those of (y, scale, zero_point, mean_square, mean_square_error) that the arguments call for, as the kind of array that x is.
        """
    @overload
    def encode_weight(self, x: Values, format: FloatFormat, *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Array, Array, Array]: ...
    @overload
    def encode_weight(self, x: Torch, format: Literal['fp8', 'fp8-block', 'w8a8', 'w8a16', 'w4a16', 'nvfp4', 'mxfp4'], *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Torch, Torch, Torch, Torch]: ...
    @overload
    def encode_weight(self, x: Values, format: Literal['fp8', 'fp8-block', 'w8a8', 'w8a16', 'w4a16', 'nvfp4', 'mxfp4'], *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Array, Array, Array, Array]: ...
    @overload
    def encode_weight(self, x: Torch, format: Literal['w4a16-asym'], *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Torch, Torch, Torch, Torch, Torch]: ...
    @overload
    def encode_weight(self, x: Values, format: Literal['w4a16-asym'], *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> tuple[Array, Array, Array, Array, Array]: ...
    @overload
    def encode_weight(self, x: Values, format: TargetFormat, *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Any: ...
    @overload
    def decode_weight(self, x: Torch, format: ReadFormat, scale: Values, zero_point: Values | None = ..., *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., group_index: Values | None = ..., table: Values | None = ..., width: int | None = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Torch:
        """The weight `[out, in]` that a checkpoint's tensors stand for.

        Args:
            x: The weight's elements, in the dtype and the shape that its format stores.
            format: How the checkpoint stores it.
            scale: The scales, as they are stored.
            zero_point: The packed zero points, where the format has them.
            block_size: A group's size, or [rows, columns], if not the format's usual one.
            global_scale: For NVFP4: the scale of the scales.
            group_index: For act order: each input's group, as int32.
            table: For bitsandbytes: the value of each code.
            width: The number of inputs, where words are padded or the format is flat.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def decode_weight(self, x: Values, format: ReadFormat, scale: Values, zero_point: Values | None = ..., *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., group_index: Values | None = ..., table: Values | None = ..., width: int | None = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Array: ...
    def chain(self, x: Values, steps: Sequence[Step], *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Any:
        """Feeds each step's `y` to the next, fused wherever one pass over memory can do it.

        Args:
            x: What the first step takes.
            steps: Up to 32 ops with their arguments. Only the last may return more than y.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            What the last step does, as the kind of array that x is.
        """

class AsyncOpMethods(Methods[Later[Any], Later[dict[str, Any]], Later[list[dict[str, Any]]]], metaclass=ABCMeta):
    @overload
    def scale(self, x: Torch, scale: Number = ..., bias: Number = ..., *, bias_after_scale: bool = ..., truncate: bool = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """`x * scale + bias`, or `(x + bias) * scale`.

        Args:
            x: Floats or integers. With out_dtype, also narrow floats.
            scale: The factor. By default 1.
            bias: What is added. By default 0.
            bias_after_scale: Whether to multiply first. By default true.
            truncate: For integer x: casts scale and bias toward zero, as Paddle does. By default false.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def scale(self, x: Values, scale: Number = ..., bias: Number = ..., *, bias_after_scale: bool = ..., truncate: bool = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def per_channel_scale(self, x: Torch, scales: Values, axis: int = ..., *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """`x * scales` along an axis.

        Args:
            x: Floats. With out_dtype, also integers and narrow floats.
            scales: 1-D floats, one for each position along axis.
            axis: The axis of the channels. By default -1.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def per_channel_scale(self, x: Values, scales: Values, axis: int = ..., *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def dequantize(self, x: Torch, scale: Number | None = ..., shift: Number = ..., *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """`(x - shift) / scale`, as in Paddle and oneDNN.

        Args:
            x: int8, uint8 or bfloat16.
            scale: The number to divide by. Only bfloat16 x may go without.
            shift: What is subtracted first. By default 0.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def dequantize(self, x: Values, scale: Number | None = ..., shift: Number = ..., *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def cast(self, x: Torch, out_dtype: Float | DTypeObject, *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """x in another float dtype, rounded once.

        Args:
            x: Floats, integers or narrow floats.
            out_dtype: The dtype of y.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def cast(self, x: Values, out_dtype: Float | DTypeObject, *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def layer_norm(self, x: Torch, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: Literal[False] = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """Zero mean and unit variance over the trailing axes, then `* weight + bias`.

        Args:
            x: Floats. With out_dtype, also integers and narrow floats.
            weight: Floats to multiply by, flat or broadcast to the normalised axes.
            bias: Floats to add last, shaped as weight may be.
            begin_norm_axis: The first of the axes that are normalised together. By default -1.
            epsilon: What is added under the root. By default 1e-05.
            return_stats: Whether to return mean and variance too. By default false.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            Those of (y, mean, variance) that the arguments call for, as the kind of array that x is.
        """
    @overload
    def layer_norm(self, x: Values, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: Literal[False] = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def layer_norm(self, x: Torch, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: Literal[True], x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Torch, Torch, Torch]]: ...
    @overload
    def layer_norm(self, x: Values, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: Literal[True], x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Array, Array, Array]]: ...
    @overload
    def layer_norm(self, x: Values, weight: Values | None = ..., bias: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., return_stats: bool = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Any]: ...
    @overload
    def rms_norm(self, x: Torch, weight: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """Unit root mean square over the trailing axes, then `* weight`: ONNX RMSNormalization.

        Args:
            x: Floats. With out_dtype, also integers and narrow floats.
            weight: Floats to multiply by, flat or broadcast to the normalised axes.
            begin_norm_axis: The first of the axes that are normalised together. By default -1.
            epsilon: What is added under the root. By default 1e-05.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def rms_norm(self, x: Values, weight: Values | None = ..., *, begin_norm_axis: int = ..., epsilon: Number = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def l2_normalize(self, x: Torch, *, epsilon: Number = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """`x / max(norm(x), epsilon)` over the last axis.

        Args:
            x: Floats. With out_dtype, also integers and narrow floats.
            epsilon: The least length to divide by. By default 1e-12.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def l2_normalize(self, x: Values, *, epsilon: Number = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def quantize_linear(self, x: Torch, scale: Values, zero_point: Values | None = ..., *, axis: int | None = ..., block_size: int | Sequence[int] | None = ..., dtype: Quantized | DTypeObject | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """`saturate(round(x / scale) + zero_point)`: ONNX QuantizeLinear.

        Args:
            x: Floats or int32.
            scale: The size of one step: a number, 1-D along axis, or of the rank of x.
            zero_point: The code that stands for zero, in any form that scale may have.
            axis: Where a 1-D scale, or the blocks, run.
            block_size: Elements that share a scale along axis, or a list for the trailing axes.
            dtype: The dtype of y: that of a zero_point tensor if left out, or else int8.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def quantize_linear(self, x: Values, scale: Values, zero_point: Values | None = ..., *, axis: int | None = ..., block_size: int | Sequence[int] | None = ..., dtype: Quantized | DTypeObject | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def dequantize_linear(self, x: Torch, scale: Values, zero_point: Values | None = ..., *, axis: int | None = ..., block_size: int | Sequence[int] | None = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., scale_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """`(x - zero_point) * scale`: ONNX DequantizeLinear.

        Args:
            x: Integers of 4, 8 or 16 bits, int32 or narrow floats.
            scale: The size of one step: a number, 1-D along axis, or of the rank of x.
            zero_point: The code that stands for zero, in any form that scale may have.
            axis: Where a 1-D scale, or the blocks, run.
            block_size: Elements that share a scale along axis, or a list for the trailing axes.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            scale_dtype: What scale holds if it is raw storage, such as float8_e8m0fnu in uint8.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def dequantize_linear(self, x: Values, scale: Values, zero_point: Values | None = ..., *, axis: int | None = ..., block_size: int | Sequence[int] | None = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., scale_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def dynamic_quantize(self, x: Torch, dtype: Literal['int16', 'int8', 'int4', 'float8_e4m3fn', 'float8_e5m2', 'float4_e2m1fn'] = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: Literal[True] | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Torch, Torch]]:
        """Finds a scale for each row, each block or the whole tensor, then quantizes.

        Args:
            x: Floats or int32.
            dtype: The dtype of y. By default "int8".
            block_size: Elements of a row that share a scale, or a list for the trailing axes.
            per_tensor: Whether one scale serves all of x. By default false.
            symmetric: If false, as for unsigned dtypes, it finds a zero_point too.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            Those of (y, scale, zero_point) that the arguments call for, as the kind of array that x is.
        """
    @overload
    def dynamic_quantize(self, x: Values, dtype: Literal['int16', 'int8', 'int4', 'float8_e4m3fn', 'float8_e5m2', 'float4_e2m1fn'] = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: Literal[True] | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Array, Array]]: ...
    @overload
    def dynamic_quantize(self, x: Torch, dtype: Quantized | DTypeObject = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: Literal[False], x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Torch, Torch, Torch]]: ...
    @overload
    def dynamic_quantize(self, x: Values, dtype: Quantized | DTypeObject = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: Literal[False], x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Array, Array, Array]]: ...
    @overload
    def dynamic_quantize(self, x: Torch, dtype: Literal['uint16', 'uint8', 'uint4'], *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: bool | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Torch, Torch, Torch]]: ...
    @overload
    def dynamic_quantize(self, x: Values, dtype: Literal['uint16', 'uint8', 'uint4'], *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: bool | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Array, Array, Array]]: ...
    @overload
    def dynamic_quantize(self, x: Values, dtype: Quantized | DTypeObject = ..., *, block_size: int | Sequence[int] | None = ..., per_tensor: bool = ..., symmetric: bool | None = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Any]: ...
    @overload
    def truncate_dim(self, x: Torch, size: int, *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """The first `size` elements of the last axis, as Matryoshka embeddings allow.

        Args:
            x: Any dtype; float8_e5m2 needs out_dtype.
            size: How much of the last axis to keep.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def truncate_dim(self, x: Values, size: int, *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def stats(self, x: Torch, axis: int = ..., *, per_tensor: bool = ..., x_dtype: DType | DTypeObject | None = ...) -> Later[tuple[Torch, Torch, Torch, Torch]]:
        """The least value, the greatest, the mean and the biased variance, for each position along an axis.

        Args:
            x: Floats, integers or narrow floats.
            axis: The axis that is kept. By default -1.
            per_tensor: Whether to reduce over all of x. By default false.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.

        Returns:
            Those of (min, max, mean, variance) that the arguments call for, as the kind of array that x is.
        """
    @overload
    def stats(self, x: Values, axis: int = ..., *, per_tensor: bool = ..., x_dtype: DType | DTypeObject | None = ...) -> Later[tuple[Array, Array, Array, Array]]: ...
    @overload
    def quantize_range(self, x: Torch, min: Values, max: Values, dtype: Literal['int8', 'uint8'] = ..., *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """`clamp(floor((x - min) / step), 0, 255)`, less 128 for int8, as in sentence-transformers.

        Args:
            x: Floats.
            min: The low end of the range: a number, or 1-D along the last axis.
            max: The high end, likewise.
            dtype: The dtype of y. By default "int8".
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def quantize_range(self, x: Values, min: Values, max: Values, dtype: Literal['int8', 'uint8'] = ..., *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def dequantize_range(self, x: Torch, min: Values, max: Values, *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """The middle of each code's bucket: `min + (code + 0.5) * step`.

        Args:
            x: int8 or uint8.
            min: The low end of the range: a number, or 1-D along the last axis.
            max: The high end, likewise.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def dequantize_range(self, x: Values, min: Values, max: Values, *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def binarize(self, x: Torch, threshold: Values | None = ..., *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """One bit for `x > threshold`, eight to a uint8 along the last axis, the first in the top bit.

        Args:
            x: Floats, integers or narrow floats.
            threshold: A number, or 1-D along the last axis. By default 0.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def binarize(self, x: Values, threshold: Values | None = ..., *, x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    @overload
    def encode_weight(self, x: Torch, format: FloatFormat, *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Torch, Torch, Torch]]:
        """A weight `[out, in]` as a checkpoint stores it, with what that does to each row.

        Args:
            x: A matrix of float32, float16 or bfloat16.
            format: A float dtype, or a format of compressed-tensors.
            block_size: A group's size, or [rows, columns], if not the format's usual one.
            global_scale: For NVFP4: the scale of the scales.
            signed_scales: For w4a16: whether a scale takes the sign of its extreme. By default false.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out: An array that receives y. It may be x.

        Returns:
            Those of (y, scale, zero_point, mean_square, mean_square_error) that the arguments call for, as the kind of array that x is.
        """
    @overload
    def encode_weight(self, x: Values, format: FloatFormat, *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Array, Array, Array]]: ...
    @overload
    def encode_weight(self, x: Torch, format: Literal['fp8', 'fp8-block', 'w8a8', 'w8a16', 'w4a16', 'nvfp4', 'mxfp4'], *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Torch, Torch, Torch, Torch]]: ...
    @overload
    def encode_weight(self, x: Values, format: Literal['fp8', 'fp8-block', 'w8a8', 'w8a16', 'w4a16', 'nvfp4', 'mxfp4'], *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Array, Array, Array, Array]]: ...
    @overload
    def encode_weight(self, x: Torch, format: Literal['w4a16-asym'], *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Torch, Torch, Torch, Torch, Torch]]: ...
    @overload
    def encode_weight(self, x: Values, format: Literal['w4a16-asym'], *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[tuple[Array, Array, Array, Array, Array]]: ...
    @overload
    def encode_weight(self, x: Values, format: TargetFormat, *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., signed_scales: bool = ..., x_dtype: DType | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Any]: ...
    @overload
    def decode_weight(self, x: Torch, format: ReadFormat, scale: Values, zero_point: Values | None = ..., *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., group_index: Values | None = ..., table: Values | None = ..., width: int | None = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Torch]:
        """The weight `[out, in]` that a checkpoint's tensors stand for.

        Args:
            x: The weight's elements, in the dtype and the shape that its format stores.
            format: How the checkpoint stores it.
            scale: The scales, as they are stored.
            zero_point: The packed zero points, where the format has them.
            block_size: A group's size, or [rows, columns], if not the format's usual one.
            global_scale: For NVFP4: the scale of the scales.
            group_index: For act order: each input's group, as int32.
            table: For bitsandbytes: the value of each code.
            width: The number of inputs, where words are padded or the format is flat.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            y, as the kind of array that x is.
        """
    @overload
    def decode_weight(self, x: Values, format: ReadFormat, scale: Values, zero_point: Values | None = ..., *, block_size: int | Sequence[int] | None = ..., global_scale: Number | None = ..., group_index: Values | None = ..., table: Values | None = ..., width: int | None = ..., x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Array]: ...
    def chain(self, x: Values, steps: Sequence[Step], *, x_dtype: DType | DTypeObject | None = ..., out_dtype: Float | DTypeObject | None = ..., out: SupportsArray | None = ...) -> Later[Any]:
        """Feeds each step's `y` to the next, fused wherever one pass over memory can do it.

        Args:
            x: What the first step takes.
            steps: Up to 32 ops with their arguments. Only the last may return more than y.
            x_dtype: What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values.
            out_dtype: Another float dtype for y.
            out: An array that receives y. It may be x.

        Returns:
            What the last step does, as the kind of array that x is.
        """
