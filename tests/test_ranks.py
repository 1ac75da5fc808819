"""One model over several processes."""

import copy
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from helpers import PADDED, TORCH, children, is_running, shared_file, wait_until
from reference import logprob_gaps
from serving import launch
from test_families import CASES, LARGE_FAMILIES, TOKENS
from test_fp8 import save_pair
from test_invariance import PARAMS, answers
from tiny_models import save_tiny

from treadle import LLM, LoadError, SamplingParams
from treadle.distributed import driver
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.engine.resources import WorkerResources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")

EIGHT_HEADS = {"hidden_size": 80, "num_attention_heads": 8}
LATENT = EIGHT_HEADS | {"num_key_value_heads": 8}


def ranks(count, expert_parallel=False):
    return {"tensor_parallel_size": count, "enable_expert_parallel": expert_parallel}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama, biases", ranks(8)),
        ("llama, tied", ranks(2)),
        ("mistral, window", ranks(2)),
        ("qwen2, window", ranks(2)),
        ("qwen3", ranks(4)),
        ("granitemoe", ranks(2)),
        ("granitemoe", ranks(2, True)),
        ("ernie, biases", ranks(2)),
        ("ernie moe", ranks(4, True)),
        ("deepseek v2 lite", ranks(2)),
        ("qwen2 moe", ranks(2, True)),
        ("qwen3 moe", ranks(2)),
        ("qwen2 moe", ranks(2, True) | PADDED),
        ("deepseek v3, other choices", ranks(2) | TORCH),
    ],
    ids=lambda own: own if isinstance(own, str) else str(list(own.values())[:3]),
)
def test_every_family_matches_transformers(tmp_path, name, options):
    model_type, settings = (CASES | LARGE_FAMILIES)[name]
    shape = LATENT if "deepseek" in name or "tied" in name else EIGHT_HEADS
    folder = save_tiny(tmp_path, model_type, **copy.deepcopy(settings) | shape)
    assert logprob_gaps(LLM(folder, **options), folder, TOKENS).mean < (
        0.002 if name in CASES else 0.01
    )


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Wide enough for some cuts to fall between groups of scales, and others within one."""
    shape = LATENT | {"hidden_size": 208, "moe_intermediate_size": 260, "v_head_dim": 32}
    return save_pair(tmp_path_factory.mktemp("fp8"), "deepseek_v3", "block", **shape)


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("count", [2, 4, 8])
def test_an_fp8_deepseek_matches_transformers(deepseek, count, expert_parallel):
    fp8, twin = deepseek
    gap = logprob_gaps(LLM(fp8, **ranks(count, expert_parallel)), twin, TOKENS).mean
    print(f"{count} ranks, by expert {expert_parallel}: mean absolute difference {gap:.5f}")
    assert gap < 0.01


@pytest.mark.parametrize("options", [ranks(4, True), ranks(4) | {"quantization": "int4"}], ids=str)
def test_four_ranks_give_the_same_answer_under_load(deepseek, options):
    prompts = [TOKENS[:270], TOKENS[:275], TOKENS[:9]]
    llm = LLM(deepseek[0], **options, num_gpu_blocks_override=21)
    alone = [answers(llm.generate(*pair))[0] for pair in zip(prompts, PARAMS, strict=True)]
    others = [TOKENS[i : 2 * i + 30] for i in range(1, 17)]
    noise = [SamplingParams(max_tokens=20 + i, ignore_eos=True) for i in range(16)]
    llm._engine.scheduler.max_num_batched_tokens = 37
    crowded = llm.generate(others[:8] + prompts + others[8:], noise[:8] + PARAMS + noise[8:])
    assert answers(crowded[8:11]) == alone
    assert llm._engine.stats().num_preemptions


def test_ranks_without_shared_memory_give_the_same_bits(deepseek, monkeypatch):
    """As between machines. The first chunks of a prompt select no rows."""
    options = ranks(2, True) | {"max_num_batched_tokens": 40}
    expected = answers(LLM(deepseek[0], **options).generate([TOKENS[:99]] * 3, PARAMS))
    local = driver.on_this_machine
    monkeypatch.setattr(driver, "on_this_machine", lambda *own: local(*own)._replace(memory=None))
    assert answers(LLM(deepseek[0], **options).generate([TOKENS[:99]] * 3, PARAMS)) == expected


@pytest.mark.parametrize(
    ("name", "options", "most"),
    [
        ("DeepSeek-R1", ranks(8), 1.02),
        ("DeepSeek-R1", ranks(8, True), 1.02),
        ("Qwen3-30B-A3B", ranks(4), 1.01),
        ("Qwen3-0.6B", ranks(8), 1.01),
    ],
)
def test_each_rank_holds_about_its_share(tmp_path, name, options, most):
    (tmp_path / "config.json").write_text(shared_file(f"data/configs/{name}.json").read_text())
    options = EngineOptions(**options)
    checkpoint, count = Checkpoint.read(str(tmp_path), options), options.tensor_parallel_size

    def size(model):
        return sum(part.count * part.width for weight in model.weights for part in weight.parts)

    for rank in (0, count - 1):
        assert (
            1 <= size(checkpoint.model_shard(rank, options)) * count / size(checkpoint.model) < most
        )


def test_a_split_that_cannot_work_names_those_that_can(tiny):
    with pytest.raises(LoadError, match=r"6 attention heads over 2 KV heads.*: 1, 2, 6"):
        LLM(tiny, **ranks(4))


def test_seats_follow_the_numa_nodes():
    machine = WorkerResources([[n, n + 8] for n in range(8)], num_threads=8, memory_bytes=100)
    assert machine.partition(1, 2, cards=4) == WorkerResources(
        [[4, 12], [5, 13], [6, 14], [7, 15]], 4, 50, 4
    )
    assert [machine.partition(n, 3).threads for n in range(3)] == [2, 3, 3]
    assert machine.partition(15, 16) == WorkerResources(machine.cores, 1, 6, 15)
    assert (
        WorkerResources(machine.cores, num_threads=2, memory_bytes=0).partition(0, 2).threads == 1
    )  # under a quota


def test_ranks_end_with_their_model_and_leave_the_caller_unbound(tiny):
    before, cpus = set(children(os.getpid())), os.sched_getaffinity(0)
    llm = LLM(tiny, **ranks(2), download_dir=tiny, enable_prefix_caching=None)
    [rank] = set(children(os.getpid())) - before
    assert os.sched_getaffinity(0) == cpus
    del llm
    gc.collect()
    assert not is_running(rank)


def test_a_rank_that_dies_fails_its_requests_and_the_health(tiny):
    with launch("serve", tiny, "--port", 0, "-tp", 6) as (process, server, _):
        others = children(process.pid)
        stream = server.events(prompt="Hi", max_tokens=2000, ignore_eos=True)
        next(stream)
        os.kill(others[2], signal.SIGKILL)
        assert "Rank 3 has stopped" in list(stream)[-1]["error"]["message"]
        assert server.fetch("/health")[0] == 503
        assert server.fetch("/v1/completions", {"prompt": "Hi"})[0] == 503
        wait_until(lambda: server.is_idle() and not any(map(is_running, others)))


def test_nothing_outlives_a_server_that_is_killed(tiny):
    with launch("serve", tiny, "--port", 0, "-tp", 2, "-dp", 2) as (process, server, _):
        replicas = children(process.pid)
        everyone = replicas + [rank for own in replicas for rank in children(own)]
        assert len(everyone) == 4
        maps = Path(f"/proc/{everyone[-1]}/maps").read_text()
        assert "/memfd:treadle-ranks" in maps  # it has no name to leave behind
        next(stream := server.events(prompt="Hi", max_tokens=2000, ignore_eos=True))
        process.kill()
        wait_until(lambda: not any(map(is_running, everyone)))
        stream.close()
