"""The typed methods, written once. Each hands a flow to `_drive`, which `AsyncClient` makes a coroutine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, Never, TypeVar

from quantwire import batches, calls
from quantwire.transports.base import Flow, Transport
from quantwire_protocol.dtypes import DType, Float, Quantized
from quantwire_protocol.ops import Op
from quantwire_protocol.weights import ReadFormat, TargetFormat

Array = Any
"""A NumPy array or a torch tensor. Results are of x's kind, and on its device."""
BlockSize = int | Sequence[int] | None

Result = TypeVar("Result")
Named = TypeVar("Named")
Batch = TypeVar("Batch")


class Methods(ABC, Generic[Result, Named, Batch]):
    """An op's method returns `y`, or a tuple of `y` and the further outputs. `out=` receives `y`."""

    transport: Transport
    """Not part of the stable interface."""

    @abstractmethod
    def _drive(self, flow: Flow[Any]) -> Any: ...

    def _op(self, op: str, x: Array, out: Array, /, **arguments: Any) -> Result:
        """Unknown arguments are passed on, so that they are refused with the way out."""
        return self._drive(calls.unpacked(self.transport, op, x, arguments, out))  # type: ignore[no-any-return]

    def run(self, op: str, x: Array, *, out: Array = None, **arguments: Any) -> Named:
        """Any op or pipeline by name. Returns its outputs by name."""
        return self._drive(calls.run(self.transport, op, x, arguments, out))  # type: ignore[no-any-return]

    def batch(self, op: str, items: Sequence[Mapping[str, Array]], **arguments: Any) -> Batch:
        """Many tensors in one call. Each item holds tensor arguments, and all share the rest."""
        return self._drive(batches.run(self.transport, op, items, arguments))  # type: ignore[no-any-return]

    def table(
        self,
        op: str,
        table: Any,
        column: str | None = None,
        *,
        returns: Literal["pyarrow", "polars", "pandas"] = "pyarrow",
        **arguments: Any,
    ) -> Result:
        """Runs an op on a column of a pyarrow, Polars, pandas or DuckDB table."""
        from quantwire.tables import run_table  # pyarrow is slow to import.

        return self._drive(run_table(self.transport, op, table, column, arguments, returns))  # type: ignore[no-any-return]

    def ops(self) -> Named:
        """The ops, pipelines and limits."""
        return self._drive(self.transport.offered())  # type: ignore[no-any-return]

    def scale(
        self,
        x: Array,
        scale: float = 1,
        bias: float = 0,
        *,
        bias_after_scale: bool = True,
        truncate: bool = False,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """`x * scale + bias`, or `(x + bias) * scale`."""
        return self._op(
            "scale",
            x,
            out,
            scale=scale,
            bias=bias,
            bias_after_scale=bias_after_scale,
            truncate=truncate,
            x_dtype=x_dtype,
            out_dtype=out_dtype,
            **unknown,
        )

    def per_channel_scale(
        self,
        x: Array,
        scales: Array = None,
        axis: int = -1,
        *,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """`x * scales` along `axis`."""
        return self._op(
            "per_channel_scale", x, out, scales=scales, axis=axis, x_dtype=x_dtype, out_dtype=out_dtype, **unknown
        )

    def dequantize(
        self,
        x: Array,
        scale: float | None = None,
        shift: float = 0,
        *,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """`(x - shift) / scale`. For ONNX's meaning, see `dequantize_linear`."""
        return self._op("dequantize", x, out, scale=scale, shift=shift, x_dtype=x_dtype, out_dtype=out_dtype, **unknown)

    def layer_norm(
        self,
        x: Array,
        weight: Array = None,
        bias: Array = None,
        *,
        begin_norm_axis: int = -1,
        epsilon: float = 1e-5,
        return_stats: bool = False,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """Returns `y`, or `(y, mean, variance)` with `return_stats`."""
        return self._op(
            "layer_norm",
            x,
            out,
            weight=weight,
            bias=bias,
            begin_norm_axis=begin_norm_axis,
            epsilon=epsilon,
            return_stats=return_stats,
            x_dtype=x_dtype,
            out_dtype=out_dtype,
            **unknown,
        )

    def rms_norm(
        self,
        x: Array,
        weight: Array = None,
        *,
        begin_norm_axis: int = -1,
        epsilon: float = 1e-5,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """ONNX RMSNormalization."""
        return self._op(
            "rms_norm",
            x,
            out,
            weight=weight,
            begin_norm_axis=begin_norm_axis,
            epsilon=epsilon,
            x_dtype=x_dtype,
            out_dtype=out_dtype,
            **unknown,
        )

    def l2_normalize(
        self,
        x: Array,
        *,
        epsilon: float = 1e-12,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """`x / max(norm(x), epsilon)` over the last axis."""
        return self._op("l2_normalize", x, out, epsilon=epsilon, x_dtype=x_dtype, out_dtype=out_dtype, **unknown)

    def quantize_linear(
        self,
        x: Array,
        scale: float | Array = None,
        zero_point: int | Array = None,
        *,
        axis: int | None = None,
        block_size: BlockSize = None,
        dtype: Quantized | None = None,
        x_dtype: DType | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """`saturate(round(x / scale) + zero_point)`: ONNX QuantizeLinear."""
        return self._op(
            "quantize_linear",
            x,
            out,
            scale=scale,
            zero_point=zero_point,
            axis=axis,
            block_size=block_size,
            dtype=dtype,
            x_dtype=x_dtype,
            **unknown,
        )

    def dequantize_linear(
        self,
        x: Array,
        scale: float | Array = None,
        zero_point: int | Array = None,
        *,
        axis: int | None = None,
        block_size: BlockSize = None,
        scale_dtype: DType | None = None,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """`(x - zero_point) * scale`: ONNX DequantizeLinear."""
        return self._op(
            "dequantize_linear",
            x,
            out,
            scale=scale,
            zero_point=zero_point,
            axis=axis,
            block_size=block_size,
            scale_dtype=scale_dtype,
            x_dtype=x_dtype,
            out_dtype=out_dtype,
            **unknown,
        )

    def dynamic_quantize(
        self,
        x: Array,
        dtype: Quantized = "int8",
        *,
        block_size: BlockSize = None,
        per_tensor: bool = False,
        symmetric: bool | None = None,
        x_dtype: DType | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """Returns `(y, scale)`, or `(y, scale, zero_point)` if asymmetric."""
        return self._op(
            "dynamic_quantize",
            x,
            out,
            dtype=dtype,
            block_size=block_size,
            per_tensor=per_tensor,
            symmetric=symmetric,
            x_dtype=x_dtype,
            **unknown,
        )

    def cast(
        self, x: Array, out_dtype: Float, *, x_dtype: DType | None = None, out: Array = None, **unknown: Never
    ) -> Result:
        """x in another float dtype, rounded once."""
        return self._op("cast", x, out, out_dtype=out_dtype, x_dtype=x_dtype, **unknown)

    def truncate_dim(
        self,
        x: Array,
        size: int,
        *,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """The first `size` elements of the last axis."""
        return self._op("truncate_dim", x, out, size=size, x_dtype=x_dtype, out_dtype=out_dtype, **unknown)

    def stats(
        self, x: Array, axis: int = -1, *, per_tensor: bool = False, x_dtype: DType | None = None, **unknown: Never
    ) -> Result:
        """Returns `(min, max, mean, variance)`, with a value for each position along `axis`."""
        return self._op("stats", x, None, axis=axis, per_tensor=per_tensor, x_dtype=x_dtype, **unknown)

    def quantize_range(
        self,
        x: Array,
        min: float | Array = None,
        max: float | Array = None,
        dtype: Literal["int8", "uint8"] = "int8",
        *,
        x_dtype: DType | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """256 buckets from `min` to `max`, as in sentence-transformers."""
        return self._op("quantize_range", x, out, min=min, max=max, dtype=dtype, x_dtype=x_dtype, **unknown)

    def dequantize_range(
        self,
        x: Array,
        min: float | Array = None,
        max: float | Array = None,
        *,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """The middle of each code's bucket."""
        return self._op("dequantize_range", x, out, min=min, max=max, x_dtype=x_dtype, out_dtype=out_dtype, **unknown)

    def binarize(
        self,
        x: Array,
        threshold: float | Array = 0,
        *,
        x_dtype: DType | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """One bit for `x > threshold`, packed as NumPy's `packbits` does along the last axis."""
        return self._op("binarize", x, out, threshold=threshold, x_dtype=x_dtype, **unknown)

    def encode_weight(
        self,
        x: Array,
        format: TargetFormat,
        *,
        block_size: BlockSize = None,
        global_scale: float | None = None,
        signed_scales: bool = False,
        x_dtype: DType | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """Returns `(y, scale, zero_point, mean_square, mean_square_error)`, less what the format lacks."""
        return self._op(
            "encode_weight",
            x,
            out,
            format=format,
            block_size=block_size,
            global_scale=global_scale,
            signed_scales=signed_scales,
            x_dtype=x_dtype,
            **unknown,
        )

    def decode_weight(
        self,
        x: Array,
        format: ReadFormat,
        scale: Array = None,
        zero_point: Array = None,
        *,
        block_size: BlockSize = None,
        global_scale: float | Array = None,
        group_index: Array = None,
        table: Array = None,
        width: int | None = None,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """The weight `[out, in]` that a checkpoint's tensors stand for."""
        return self._op(
            "decode_weight",
            x,
            out,
            format=format,
            scale=scale,
            zero_point=zero_point,
            block_size=block_size,
            global_scale=global_scale,
            group_index=group_index,
            table=table,
            width=width,
            x_dtype=x_dtype,
            out_dtype=out_dtype,
            **unknown,
        )

    def chain(
        self,
        x: Array,
        steps: Sequence[Op | Mapping[str, Any]],
        *,
        x_dtype: DType | None = None,
        out_dtype: Float | None = None,
        out: Array = None,
        **unknown: Never,
    ) -> Result:
        """Feeds each step's `y` to the next in one call. Returns what the last step does."""
        return self._op("chain", x, out, steps=steps, x_dtype=x_dtype, out_dtype=out_dtype, **unknown)
