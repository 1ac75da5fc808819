"""Tests how a prompt's KV blocks are copied out of the cache for a KV connector."""

import threading
import tracemalloc

import numpy as np
import pytest
from helpers import wait_until
from serving import serve
from test_families import TOKENS
from test_handover import BODY, HANG_SECONDS, PREFILL
from test_scheduler import drain

from treadle import LLM
from treadle.engine import exports
from treadle.engine.messages import EngineSamplingParams, KVExport, Request
from treadle.engine.runner import ModelRunner
from treadle.kv_transfer import factory

PREFILL_BODY = BODY | {
    "min_tokens": 6,
    "max_tokens": 6,
    "kv_transfer_params": {"do_remote_decode": True},
}


def add_export(engine, results):
    """Add a request that ends with its first token, and exports nine blocks into `results`."""
    shape = engine.kv_cache_view().block_shape
    export = KVExport(1, lambda count: np.empty((count, *shape), np.uint8), results.append)
    engine.add_request(Request(0, TOKENS[:161], EngineSamplingParams(), 1, kv_export=export))


@pytest.mark.parametrize("in_background", [True, False])
def test_steps_go_on_during_a_copy_and_never_overwrite_its_blocks(tiny, monkeypatch, in_background):
    engine = LLM(tiny, num_gpu_blocks_override=12, enable_prefix_caching=False)._engine
    expected, results, copiers, may_copy = [], [], [], threading.Event()
    add_export(engine, expected)
    drain(engine)
    add_export(engine, results)
    read_blocks = engine.runner.read_blocks_into

    def read_when_allowed(blocks, *arguments):
        copiers.append(threading.current_thread())
        assert not in_background or may_copy.wait(HANG_SECONDS)
        return read_blocks(blocks, *arguments)

    engine.runner.read_blocks_into = read_when_allowed
    monkeypatch.setattr(exports, "PIECE_BYTES", 1)
    monkeypatch.setattr(ModelRunner, "is_cache_local", in_background)
    monkeypatch.setattr(exports, "time", SlowClock())
    assert engine.step()[0].finish_reason
    for id in range(1, 6):
        engine.add_request(Request(id, [id] * 40, EngineSamplingParams(), 1))
        assert [output.request_id for output in engine.step()] == [id]
    assert (results, engine.stats().num_free_blocks) == ([], 3)
    may_copy.set()
    engine.finish_exports()
    np.testing.assert_array_equal(results, expected)
    assert [thread is threading.current_thread() for thread in copiers] == [not in_background] * 9
    assert (engine.has_unfinished_requests, engine.stats().num_free_blocks) == (False, 12)


class SlowClock:
    """A clock by which anything takes longer than a step."""

    now = 0

    def perf_counter(self):
        self.now += HANG_SECONDS
        return self.now


def test_the_kernels_copy_blocks_once(tiny):
    llm = LLM(tiny, block_size=32)
    llm.generate([TOKENS[:290]])
    runner, blocks = llm._engine.runner, [7, 0, 3, 5, 1, 2]
    out = np.zeros_like(expected := runner.read_blocks(blocks))
    tracemalloc.start()
    runner.read_blocks_into(blocks, out)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert out.any()
    assert (out.tobytes(), peak_bytes < out.nbytes / 2) == (expected.tobytes(), True)


def test_nothing_is_copied_beyond_the_memory_limit(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(factory, "TRANSIT_FRACTION", 1e-9)
    with serve(tiny, kv_options=PREFILL | {"prompt_cache_dir": str(tmp_path)}) as server:
        reads = []
        server.engine.runner.read_blocks_into = lambda *arguments: reads.append(arguments)
        assert not server.post(**PREFILL_BODY).get("kv_transfer_params")
        assert server.choices(**BODY)
        wait_until(lambda: server.metrics()["treadle:prompt_cache_failed_writes_total"] == 2)
    assert (reads, "not offered" in caplog.text) == ([], True)


def test_a_reply_waits_for_its_copy_and_fails_alone_with_it(tiny):
    copying, may_fail = threading.Event(), threading.Event()

    def fail_when_allowed(*_):
        copying.set()
        may_fail.wait(HANG_SECONDS)
        raise OSError("the copy broke")

    with serve(tiny, kv_options=PREFILL) as server:
        server.engine.runner.read_blocks_into = fail_when_allowed
        with server.open_completion(**PREFILL_BODY) as connection:
            assert copying.wait(HANG_SECONDS)
            assert server.choices(**BODY)
            may_fail.set()
            assert b" 500 " in connection.recv(100)
        wait_until(server.is_idle)
        del server.engine.runner.read_blocks_into
        reply = server.post(**PREFILL_BODY)
        assert reply["kv_transfer_params"]
        assert reply["usage"]["completion_tokens"] == 12
