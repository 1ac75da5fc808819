"""Prompts that outlast a server, and scores that reuse a prefix."""

import errno
import os
import stat
import threading

import pytest
from helpers import PASSAGE, wait_until
from safetensors.torch import load_file, save_file
from serving import serve
from test_families import TOKENS
from test_handover import BODY, PORTABLE, cached, prefilled

from treadle import LLM, LoadError, SamplingParams
from treadle.engine import logprobs_cache
from treadle.engine.messages import AddRequests, EngineSamplingParams, Request
from treadle.engine.options import EngineOptions
from treadle.kv_transfer import block_files
from treadle.kv_transfer.options import KVTransferOptions
from treadle.replicas.pool import load_replicas


def life(model, folder, body=BODY, size=10, **options):
    """Of a server that answers one request."""
    kv_options = {"prompt_cache_dir": str(folder), "prompt_cache_size": size}
    with serve(model, kv_options=kv_options, **options) as server:
        reply = server.post(**body)
    return reply["choices"], cached(reply)


@pytest.fixture
def saved(tiny, tmp_path):
    """A folder, its files from the prompt's first block on, and the answer."""
    answer, count = life(tiny, folder := tmp_path / "new" / "prompts")
    assert count == 0
    return folder, sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns), answer


def test_a_prompt_survives_a_restart_in_private_files(tiny, saved):
    folder, files, answer = saved
    assert life(tiny, folder) == (answer, PORTABLE)
    assert life(tiny, folder, BODY | {"prompt": PASSAGE[:40] + "?" * 99})[1] == 32
    assert life(tiny, folder, BODY | {"cache_salt": "other"}) == (answer, 0)
    assert [stat.S_IMODE(own.stat().st_mode) for own in (folder, files[0])] == [0o700, 0o600]


def test_any_damage_costs_one_recomputation(tiny, saved):
    folder, files, answer = saved
    good = files[3].read_bytes()
    flipped = good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]
    for bad in b"", good[:-1], flipped, files[4].read_bytes(), good[:8] + b"\2" + good[9:]:
        files[3].write_bytes(bad)
        assert life(tiny, folder) == (answer, 3 * 16)
        assert files[3].read_bytes() == good


def test_another_model_or_format_finds_nothing(tiny_copy, tmp_path):
    life(tiny_copy, folder := tmp_path / "prompts")
    assert life(tiny_copy, folder, kv_cache_dtype="int16")[1] == 0
    tensors = load_file(path := tiny_copy / "model.safetensors")
    tensors["model.embed_tokens.weight"][50] *= 2  # neither its first row nor its last
    save_file(tensors, path)
    assert life(tiny_copy, folder)[1] == 0


def test_the_limit_keeps_a_prompts_start_and_spares_other_files(tiny, saved):
    folder, files, answer = saved
    size = files[0].stat().st_size
    (notes := folder / "notes.kv").write_text("mine")
    (left := folder / f"{'0' * 64}.kv.abc.part").write_bytes(b"of a server that was killed")
    for path in notes, left:
        os.utime(path, (0, 0))
    assert life(tiny, folder, size=10.5 * size / 2**30) == (answer, 9 * 16)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 10.5 * size
    assert (files[0].exists(), notes.exists(), left.exists()) == (True, True, False)


def test_a_full_disk_is_logged_once_and_leaves_nothing(tiny, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(block_files, "_header", full)
    with serve(tiny, kv_options={"prompt_cache_dir": str(tmp_path)}) as server:
        assert server.choices(**BODY) == server.choices(**BODY)
        wait_until(lambda: server.metrics()["treadle:prompt_cache_failed_writes_total"] == 2)
    assert (caplog.text.count("No space left"), list(tmp_path.iterdir())) == (1, [])


def test_many_damaged_files_cost_one_recomputation(tiny, saved):
    folder, files, answer = saved
    for path in files[3::2]:  # as after a power cut
        path.write_bytes(b"")
    assert [life(tiny, folder) for _ in "ab"] == [(answer, 3 * 16), (answer, PORTABLE)]


def test_the_folder_may_be_deleted_under_a_server(tiny, tmp_path):
    with serve(
        tiny, kv_options={"prompt_cache_dir": str(folder := tmp_path / "prompts")}
    ) as server:
        folder.rmdir()
        answer = server.choices(**BODY)
    assert life(tiny, folder) == (answer, PORTABLE)


def test_a_save_that_is_cut_short_keeps_the_prompts_start(tiny, tmp_path, monkeypatch):
    def write(*arguments, write=block_files.BlockFiles.write):
        if len(list(tmp_path.iterdir())) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(block_files.BlockFiles, "write", write)
    assert [life(tiny, tmp_path)[1] for _ in "ab"] == [0, 3 * 16]


def test_a_replica_finishes_saving_before_it_is_ended(tiny, tmp_path, monkeypatch):
    slow_disk = "import os, time; os.utime = lambda *_, **__: time.sleep(0.005)"
    (tmp_path / "sitecustomize.py").write_text(slow_disk)
    monkeypatch.syspath_prepend(tmp_path)
    kv_options = KVTransferOptions(prompt_cache_dir=str(folder := tmp_path / "prompts"))
    _, replicas = load_replicas(str(tiny), EngineOptions(), None, kv_options, 1, 60)
    answered = threading.Event()
    replicas.start(lambda outputs: outputs and answered.set())
    replicas.send(
        AddRequests([Request(0, [1] * (20 * 16 + 1), EngineSamplingParams(), max_tokens=1)])
    )
    answered.wait(60)
    replicas.stop(60)
    assert len(list(folder.glob("*.kv"))) == 20


def test_two_servers_share_a_folder_and_hand_over_from_it(tiny, tmp_path):
    kv_options = {"prompt_cache_dir": str(tmp_path), "kv_role": "both"}
    with (
        serve(tiny, kv_options=kv_options) as first,
        serve(tiny, kv_options=kv_options) as second,
        serve(tiny, kv_options={"kv_role": "decode", "kv_timeout": 60}) as decode,
    ):
        answer, written = first.choices(**BODY), "treadle:prompt_cache_blocks_written_total"
        wait_until(lambda: first.metrics()[written] == PORTABLE // 16)
        reply = decode.post(**prefilled(second, BODY))
        assert (reply["choices"], cached(reply)) == (answer, PORTABLE)
        assert second.metrics()["treadle:prompt_cache_blocks_read_total"] == PORTABLE // 16


def test_a_folder_that_cannot_be_one(tiny):
    with pytest.raises(LoadError, match="Cannot keep prompts in"):
        life(tiny, tiny / "config.json")


@pytest.mark.parametrize("options", [{}, {"max_num_batched_tokens": 23, "block_size": 32}])
def test_scores_are_computed_once_for_a_shared_prefix(tiny, options):
    prompts = [TOKENS[:256] + TOKENS[n : 2 * n] for n in range(0, 40, 5)]
    cold, warm = LLM(tiny, enable_prefix_caching=False), LLM(tiny, **options)

    def scores(llm, num_top, max_tokens=0):
        before = llm._engine.stats().num_computed_tokens
        params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=num_top, seed=1)
        outputs = [(own.prompt_logprobs, own.outputs) for own in llm.generate(prompts, params)]
        return outputs, llm._engine.stats().num_computed_tokens - before

    for asked in (2,), (1, 3), (5,):
        (expected, everything), (actual, computed) = scores(cold, *asked), scores(warm, *asked)
        assert actual == expected
        assert computed < everything / 3


def test_scores_that_were_evicted_are_computed_again(tiny, monkeypatch):
    monkeypatch.setattr(logprobs_cache, "MAX_ENTRIES", 100)
    llm, params = LLM(tiny), SamplingParams(max_tokens=0, prompt_logprobs=0)
    first, second = (llm.generate(TOKENS, params)[0] for _ in range(2))
    assert (second.prompt_logprobs, second.num_cached_tokens) == (first.prompt_logprobs, 0)
