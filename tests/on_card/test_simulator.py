"""The card must notice what would break on a real one."""

import numpy as np
import pytest
import torch

from tests.card.ptx.executor import execute
from tests.card.ptx.parser import parse
from tests.card.ptx.threads import CardFaultError
from tests.support.backends import Local

KERNEL = """.entry k(.param .u64 k_param_0) .reqntid 32 {{
    ld.param.u64 %rd1, [k_param_0]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd2, %r1, 4, %rd1;
    {}; ret;
}}"""


def run(statement, size=128):
    memory = np.zeros(size, np.uint8)
    execute(parse(KERNEL.format(statement)), {"k_param_0": memory.ctypes.data}, 1, 64, [memory])
    return memory


def test_each_thread_has_its_own_registers():
    assert run("st.global.b32 [%rd2], %r1").view(np.int32).tolist() == list(range(32))


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("st.global.b32 [%rd2+4], %r1", CardFaultError, "outside"),
        ("ld.global.b32 %r2, [%rd1+2]", CardFaultError, "misaligned"),
        ("st.shared.b32 [global_smem+64], %r1", CardFaultError, "shared"),
        ("setp.lt.u32 %p1, %r1, 5; @%p1 ret; bar.sync 0", CardFaultError, "barrier"),
        ("tanh.f32 %r2, %r1", KeyError, "tanh"),
    ],
)
def test_faults(statement, error, message):
    with pytest.raises(error, match=message):
        run(statement)


def test_a_copy_is_not_done_until_it_is_waited_for():
    host = torch.from_numpy(Local.named("triton").engine.backend.allocate(4)).zero_()
    host.copy_(torch.ones(4, dtype=torch.uint8, device="cuda"), non_blocking=True)
    assert not host.any()
    torch.cuda.current_stream().synchronize()
    assert host.all()
