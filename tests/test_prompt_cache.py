"""Tests the prompt cache on disk, and the reuse of a shared prefix's prompt logprobs."""

import errno
import os
import stat
import threading
from threading import current_thread

import pytest
from helpers import PASSAGE, wait_until
from safetensors.torch import load_file, save_file
from serving import serve
from test_families import TOKENS
from test_handover import (
    BODY,
    BOTH,
    DECODE,
    HANG_SECONDS,
    NUM_TRANSFERABLE_TOKENS,
    num_cached_tokens,
    run_prefill,
)

from treadle import LLM, LoadError, SamplingParams
from treadle.engine import logprobs_cache
from treadle.engine.messages import AddRequests, EngineSamplingParams, Request
from treadle.engine.options import EngineOptions
from treadle.kv_transfer import block_files
from treadle.kv_transfer.disk import DiskKVConnector
from treadle.kv_transfer.options import KVTransferOptions
from treadle.replicas.pool import load_replicas


@pytest.fixture(autouse=True)
def finish_saving_on_stop(monkeypatch):
    """Make a server that stops wait for all its files to be written, however slow the disk is."""
    stop = DiskKVConnector.stop
    monkeypatch.setattr(DiskKVConnector, "stop", lambda self, _: stop(self, HANG_SECONDS))


def serve_once(model, folder, body=BODY, max_gib=10, **options):
    """Start a server for one request, and return its choices and its number of cached tokens."""
    kv_options = {"prompt_cache_dir": str(folder), "prompt_cache_size": max_gib}
    with serve(model, kv_options=kv_options, **options) as server:
        reply = server.post(**body)
    return reply["choices"], num_cached_tokens(reply)


@pytest.fixture
def saved_prompt(tiny, tmp_path):
    """Return a folder that holds BODY's prompt, its files in the prompt's order, and the answer."""
    folder = tmp_path / "new" / "prompts"
    answer, num_cached = serve_once(tiny, folder)
    assert num_cached == 0
    return folder, sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns), answer


def test_a_prompt_survives_a_restart_in_private_files(tiny, saved_prompt):
    folder, files, answer = saved_prompt
    assert serve_once(tiny, folder) == (answer, NUM_TRANSFERABLE_TOKENS)
    assert serve_once(tiny, folder, BODY | {"prompt": PASSAGE[:40] + "?" * 99})[1] == 32
    assert serve_once(tiny, folder, BODY | {"cache_salt": "other"}) == (answer, 0)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, files[0])] == [0o700, 0o600]


def test_any_damage_costs_one_recomputation(tiny, saved_prompt):
    folder, files, answer = saved_prompt
    good = files[3].read_bytes()
    flipped = good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]
    for bad in b"", good[:-1], flipped, files[4].read_bytes(), good[:8] + b"\2" + good[9:]:
        files[3].write_bytes(bad)
        assert serve_once(tiny, folder) == (answer, 3 * 16)
        assert files[3].read_bytes() == good


def test_another_model_or_format_finds_nothing(tiny_copy, tmp_path):
    serve_once(tiny_copy, folder := tmp_path / "prompts")
    assert serve_once(tiny_copy, folder, kv_cache_dtype="int8")[1] == 0
    for arithmetic in ("float32", "int16"):
        assert serve_once(tiny_copy, folder, arithmetic=arithmetic)[1] == 0
    tensors = load_file(path := tiny_copy / "model.safetensors")
    tensors["model.embed_tokens.weight"][50] *= 2  # neither its first row nor its last
    save_file(tensors, path)
    assert serve_once(tiny_copy, folder)[1] == 0


def test_the_limit_keeps_a_prompts_start_and_spares_other_files(tiny, saved_prompt):
    folder, files, answer = saved_prompt
    file_bytes = files[0].stat().st_size
    notes, leftover = folder / "notes.kv", folder / f"{'0' * 64}.kv.abc.part"
    notes.write_text("mine")
    leftover.write_bytes(b"of a server that was killed")
    for path in notes, leftover:
        os.utime(path, (0, 0))
    assert serve_once(tiny, folder, max_gib=10.5 * file_bytes / 2**30) == (answer, 9 * 16)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 10.5 * file_bytes
    assert (files[0].exists(), notes.exists(), leftover.exists()) == (True, True, False)


@pytest.mark.parametrize("is_disk_full", [False, True], ids=["at the limit", "on a full disk"])
def test_the_least_recently_used_prompt_makes_room(tiny, saved_prompt, monkeypatch, is_disk_full):
    """Two servers share a folder that has room for two and a half prompts."""
    folder, files, _ = saved_prompt
    max_files, pack_header = len(files) * 5 // 2, block_files._pack_header

    def pack_unless_full(*arguments):
        if len(list(folder.glob("*.kv"))) >= max_files and "writer" in current_thread().name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pack_header(*arguments)

    if is_disk_full:
        monkeypatch.setattr(block_files, "_pack_header", pack_unless_full)
    max_gib = 10 if is_disk_full else max_files * files[0].stat().st_size / 2**30
    kv_options = {"prompt_cache_dir": str(folder), "prompt_cache_size": max_gib}
    with serve(tiny, kv_options=kv_options) as later:
        with serve(tiny, kv_options=kv_options) as earlier:
            for salt in "stale", "":
                earlier.post(**BODY | {"cache_salt": salt})
        later.post(**BODY | {"cache_salt": "new"})
    assert len(list(folder.iterdir())) <= max_files
    with serve(tiny, kv_options={"prompt_cache_dir": str(folder)}) as server:
        replies = [server.post(**BODY | {"cache_salt": salt}) for salt in ("new", "", "stale")]
    new, used, stale = map(num_cached_tokens, replies)
    assert new == used == NUM_TRANSFERABLE_TOKENS > 2 * stale - 32


def test_a_look_up_that_raises_costs_only_a_computation(tiny, saved_prompt, monkeypatch, caplog):
    folder, _, answer = saved_prompt
    monkeypatch.setattr(block_files, "_read_block", lambda *_: 1 / 0)
    assert serve_once(tiny, folder) == (answer, 0)
    assert "division by zero" in caplog.text


def test_a_slow_disk_takes_few_threads_and_no_abandoned_work(tiny, tmp_path, monkeypatch):
    look_ups, disk_is_back = [], threading.Event()

    def contains_slowly(self, block_hash):
        look_ups.append(current_thread())
        disk_is_back.wait(HANG_SECONDS)

    monkeypatch.setattr(block_files.BlockFiles, "contains", contains_slowly)
    with serve(tiny, kv_options={"prompt_cache_dir": str(tmp_path)}) as server:
        with server.open_completion(prompt=[[token] * 40 for token in range(50)]):
            wait_until(lambda: len(look_ups) >= DiskKVConnector.max_concurrent_loads)
            assert server.choices(prompt="Hi")
        wait_until(lambda: server.metrics()["vllm:request_success_total abort"] == 50)
        disk_is_back.set()
        assert server.choices(prompt=[60] * 40)
    on_loaders = [thread for thread in look_ups if "writer" not in thread.name]
    assert len(set(on_loaders)) == len(on_loaders) - 1 == DiskKVConnector.max_concurrent_loads


def test_a_full_disk_is_logged_once_and_leaves_nothing(tiny, tmp_path, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(block_files, "_pack_header", raise_disk_full)
    with serve(tiny, kv_options={"prompt_cache_dir": str(tmp_path)}) as server:
        assert server.choices(**BODY) == server.choices(**BODY)
        wait_until(lambda: server.metrics()["treadle:prompt_cache_failed_writes_total"] == 2)
    assert (caplog.text.count("No space left"), list(tmp_path.iterdir())) == (1, [])


def test_many_damaged_files_cost_one_recomputation(tiny, saved_prompt):
    folder, files, answer = saved_prompt
    for path in files[3::2]:  # as after a power cut
        path.write_bytes(b"")
    assert [serve_once(tiny, folder) for _ in range(2)] == [
        (answer, 3 * 16),
        (answer, NUM_TRANSFERABLE_TOKENS),
    ]


def test_the_folder_may_be_deleted_under_a_server(tiny, tmp_path):
    folder = tmp_path / "prompts"
    with serve(tiny, kv_options={"prompt_cache_dir": str(folder)}) as server:
        folder.rmdir()
        answer = server.choices(**BODY)
    assert serve_once(tiny, folder) == (answer, NUM_TRANSFERABLE_TOKENS)


def test_a_save_that_is_cut_short_keeps_the_prompts_start(tiny, tmp_path, monkeypatch):
    write = block_files.BlockFiles.write

    def write_at_most_three(*arguments):
        if len(list(tmp_path.iterdir())) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(block_files.BlockFiles, "write", write_at_most_three)
    assert [serve_once(tiny, tmp_path)[1] for _ in range(2)] == [0, 3 * 16]


def test_a_replica_finishes_saving_before_it_is_stopped(tiny, tmp_path, monkeypatch):
    slow_disk = "import os, time; os.utime = lambda *_, **__: time.sleep(0.005)"
    (tmp_path / "sitecustomize.py").write_text(slow_disk)
    monkeypatch.syspath_prepend(tmp_path)
    folder = tmp_path / "prompts"
    kv_options = KVTransferOptions(prompt_cache_dir=str(folder))
    _, pool = load_replicas(str(tiny), EngineOptions(), None, kv_options, 1, HANG_SECONDS)
    answered = threading.Event()
    pool.start(lambda outputs: outputs and answered.set())
    request = Request(0, [1] * (20 * 16 + 1), EngineSamplingParams(), max_tokens=1)
    pool.send(AddRequests([request]))
    answered.wait(HANG_SECONDS)
    pool.stop(HANG_SECONDS)
    assert len(list(folder.glob("*.kv"))) == 20


def test_two_servers_share_a_folder_and_hand_over_from_it(tiny, tmp_path):
    kv_options = BOTH | {"prompt_cache_dir": str(tmp_path)}
    with (
        serve(tiny, kv_options=kv_options) as first,
        serve(tiny, kv_options=kv_options) as second,
        serve(tiny, kv_options=DECODE) as decode,
    ):
        answer = first.choices(**BODY)
        written = "treadle:prompt_cache_blocks_written_total"
        wait_until(lambda: first.metrics()[written] == NUM_TRANSFERABLE_TOKENS // 16)
        reply = decode.post(**run_prefill(second, BODY))
        assert (reply["choices"], num_cached_tokens(reply)) == (answer, NUM_TRANSFERABLE_TOKENS)
        assert (
            second.metrics()["treadle:prompt_cache_blocks_read_total"]
            == NUM_TRANSFERABLE_TOKENS // 16
        )


def test_a_file_in_place_of_the_folder_is_refused(tiny):
    with pytest.raises(LoadError, match="Cannot keep prompts in"):
        serve_once(tiny, tiny / "config.json")


@pytest.mark.parametrize("options", [{}, {"max_num_batched_tokens": 23, "block_size": 32}])
def test_prompt_logprobs_are_computed_once_for_a_shared_prefix(tiny, options):
    prompts = [TOKENS[:256] + TOKENS[n : 2 * n] for n in range(0, 40, 5)]
    uncached = LLM(tiny, enable_prefix_caching=False)
    caching = LLM(tiny, prefill_chunk_ms=2**30, **options)  # so that no chunk is sized by the clock

    def score(llm, num_top, max_tokens):
        """Return each prompt's logprobs and answer, and how many tokens were computed for them."""
        num_before = llm._engine.stats().num_computed_tokens
        params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=num_top, seed=1)
        results = [(out.prompt_logprobs, out.outputs) for out in llm.generate(prompts, params)]
        return results, llm._engine.stats().num_computed_tokens - num_before

    for num_top, max_tokens in (2, 0), (1, 3), (5, 0):
        expected, num_tokens = score(uncached, num_top, max_tokens)
        actual, num_computed = score(caching, num_top, max_tokens)
        assert actual == expected
        assert num_computed < num_tokens / 3


def test_prompt_logprobs_that_were_evicted_are_computed_again(tiny, monkeypatch):
    monkeypatch.setattr(logprobs_cache, "MAX_ENTRIES", 100)
    llm, params = LLM(tiny), SamplingParams(max_tokens=0, prompt_logprobs=0)
    first, second = (llm.generate(TOKENS, params)[0] for _ in range(2))
    assert (second.prompt_logprobs, second.num_cached_tokens) == (first.prompt_logprobs, 0)
