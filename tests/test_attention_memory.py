"""Checks attention's scratch. It is apart from test_kernels.py, which sanitizers also run."""

import sys

import pytest
from allocations import resident_bytes
from numpy.testing import assert_array_equal
from op_runner import OpRunner
from test_kernels import compile_attention

from treadle.backends.cpu.backend import CpuBackend


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_many_threads_attend_to_a_long_context_in_bounded_memory(normal):
    """Each of the 1,536 queries has a partial result for each of 512 spans: 151 MB in all."""
    x, outputs = normal(96, 18 * 4), []
    blocks = [index % 6 for index in range(8186)] + [*range(6, 12)]  # the context repeats itself
    for threads in (1, 10):
        op_runner = OpRunner(CpuBackend(threads=threads))
        step = compile_attention(op_runner, x, 16, 1, 4)
        step((0, range(96), range(6)))
        before = resident_bytes()
        outputs.append(step((16 * 8186, range(96), blocks)))
        assert resident_bytes() - before < 48 << 20
    assert_array_equal(*outputs)
