"""An op need not have a `y`, and says how the outputs of pieces of rows combine."""

import numpy as np
import pyarrow as pa
import pytest
from safetensors.numpy import load_file, save_file

from quantwire import ArgumentError, Client, splitting
from quantwire_kernels.plan import Primitive
from quantwire_kernels.planning.fusion import Operand, Pending
from quantwire_kernels.planning.lowerings.base import lower
from quantwire_protocol.ops import OPS, Combine, Op, by_rows
from quantwire_protocol.tensor import WHOLE, Tensor
from tests.support.bodies import fixed_lists
from tests.support.strategies import values

X = values("float32", (41, 30))


@pytest.fixture
def qw():
    """With a trial op, which only this process has."""

    class RowStats(Op):
        op = "row_stats"
        outputs = by_rows("mean", "variance")

    @lower.register
    def _(op: RowStats, x):
        stats = tuple(Operand(x.builder.output(name, "float32", x.shape[:1]), (1, WHOLE)) for name in op.outputs)
        x.emit(Pending(Primitive.CENTER, stats, x.builder.constant(0), axis=1))
        x.store(None)

    yield Client.local("cpu")
    del OPS["row_stats"]


def test_an_op_without_y_leaves_x_where_it_is(qw, apply, tmp_path):
    expected = qw.run("row_stats", X)
    assert list(expected) == ["mean", "variance"] and np.allclose(expected["variance"], X.var(1))
    with pytest.raises(ArgumentError, match="row_stats returns mean, variance"):
        qw.run("row_stats", X, out=X.copy())
    with pytest.raises(ArgumentError, match="only the last step may"):
        qw.chain(X, [{"op": "row_stats"}, {"op": "scale"}])
    table = qw.table("row_stats", pa.table({"x": fixed_lists(X)}))
    assert table.to_pydict() == {"x": X.tolist()} | {f"x_{name}": each.tolist() for name, each in expected.items()}
    save_file({"w": X}, tmp_path / "a.safetensors")
    apply("row_stats", "a.safetensors", "a.safetensors")
    stored = load_file(tmp_path / "a.safetensors")
    assert np.array_equal(stored["w"], X) and np.array_equal(stored["w_mean"], expected["mean"])
    np.save(tmp_path / "a.npy", X)
    apply("row_stats", "a.npy", "b.npy")
    assert [np.load(tmp_path / name).tolist() for name in ("b.npy", "b_variance.npy")] == [
        each.tolist() for each in expected.values()
    ]


def test_pieces_combine_to_what_the_whole_gives():
    combines = {"min": Combine.MIN, "max": Combine.MAX, "mean": Combine.MEAN, "variance": Combine.VARIANCE}
    x = X + np.arange(41, dtype=np.float32)[:, None]
    x[20, 3] = np.nan
    pieces = [
        splitting.Piece(
            len(part), {name: Tensor.from_numpy(getattr(part, name.replace("iance", ""))(0)) for name in combines}
        )
        for part in np.split(x, [1, 30])
    ]
    *_, merged = splitting.in_order(pieces, combines)
    for name, found in merged.items():
        np.testing.assert_allclose(found.to_numpy(), getattr(x, name.replace("iance", ""))(0), rtol=1e-5, strict=True)
