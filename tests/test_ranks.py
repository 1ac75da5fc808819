"""Tests one model that is split over several processes, by tensor and expert parallelism."""

import copy
import gc
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from helpers import PADDED, TORCH, children, is_running, shared_file, wait_until
from reference import logprob_gaps
from serving import launch
from test_families import CASES, LARGE_FAMILIES, TOKENS
from test_fp8 import save_fp8_and_twin
from test_invariance import PARAMS, answers
from tiny_models import save_tiny

from treadle import LLM, LoadError, SamplingParams
from treadle.distributed import driver
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.engine.resources import WorkerResources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")

EIGHT_HEADS = {"hidden_size": 80, "num_attention_heads": 8}
EIGHT_LATENT_HEADS = EIGHT_HEADS | {"num_key_value_heads": 8}
# Made-up models, large enough for the weights that every rank holds to be a small part of them.
DENSE_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 64_000,
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 96,
    "max_position_embeddings": 4096,
}
MOE_CONFIG = DENSE_CONFIG | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
}
LATENT_CONFIG = DENSE_CONFIG | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": 16,
    "q_lora_rank": 192,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1024,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
}


def ranks(num_ranks, expert_parallel=False):
    """Return the options that split a model over this many ranks."""
    return {"tensor_parallel_size": num_ranks, "enable_expert_parallel": expert_parallel}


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
    ids=lambda value: value if isinstance(value, str) else str(list(value.values())[:3]),
)
def test_every_family_matches_transformers(tmp_path, name, options):
    model_type, settings = (CASES | LARGE_FAMILIES)[name]
    shape = EIGHT_LATENT_HEADS if "deepseek" in name or "tied" in name else EIGHT_HEADS
    folder = save_tiny(tmp_path, model_type, **copy.deepcopy(settings) | shape)
    if "backend" not in options:
        options = options | {"arithmetic": "float32"}
    gaps = logprob_gaps(LLM(folder, **options), folder, TOKENS)
    assert gaps.mean < (0.002 if name in CASES else 0.01)
    # A near tie between two experts can fall the other way once keys are rounded to float16.
    assert gaps.max < (0.3 if name == "deepseek v2 lite" else 0.03)
    assert gaps.greedy_margin < 0.005


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Return the folders of an FP8 DeepSeek and of its twin in float32.

    It is wide enough for some shards to end between groups of scales, and others within one.
    """
    shape = EIGHT_LATENT_HEADS | {
        "hidden_size": 208,
        "moe_intermediate_size": 260,
        "v_head_dim": 32,
    }
    return save_fp8_and_twin(tmp_path_factory.mktemp("fp8"), "deepseek_v3", "block", **shape)


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("num_ranks", [2, 4, 8])
def test_an_fp8_deepseek_matches_transformers(deepseek, num_ranks, expert_parallel):
    fp8, twin = deepseek
    gaps = logprob_gaps(
        LLM(fp8, arithmetic="float32", **ranks(num_ranks, expert_parallel)), twin, TOKENS
    )
    print(f"{num_ranks} ranks, by expert {expert_parallel}: {gaps}")
    assert gaps.mean < 0.01
    # The worst token is as far off with one rank, and not at all if everything is in float32.
    assert gaps.max < 1.2
    assert gaps.greedy_margin < 1.4


@pytest.mark.parametrize("options", [ranks(4, True), ranks(4) | {"quantization": "int4"}], ids=str)
def test_four_ranks_give_the_same_answer_under_load(deepseek, options):
    prompts = [TOKENS[:270], TOKENS[:275], TOKENS[:9]]
    # The clock sizes no chunk, so the same requests are preempted on any machine.
    llm = LLM(deepseek[0], **options, num_gpu_blocks_override=21, prefill_chunk_ms=2**30)
    alone = [answers(llm.generate(*pair))[0] for pair in zip(prompts, PARAMS, strict=True)]
    others = [TOKENS[i : 2 * i + 30] for i in range(1, 17)]
    other_params = [SamplingParams(max_tokens=20 + i, ignore_eos=True) for i in range(16)]
    llm._engine.scheduler.max_num_batched_tokens = 37
    crowded = llm.generate(
        others[:8] + prompts + others[8:], other_params[:8] + PARAMS + other_params[8:]
    )
    assert answers(crowded[8:11]) == alone
    assert llm._engine.stats().num_preemptions


def test_ranks_without_shared_memory_give_the_same_bits(deepseek, monkeypatch):
    """Such ranks communicate as they do between machines. Early chunks have no rows of logits."""
    options = ranks(2, True) | {"max_num_batched_tokens": 40}
    expected = answers(LLM(deepseek[0], **options).generate([TOKENS[:99]] * 3, PARAMS))
    start_workers = driver.start_local_workers
    monkeypatch.setattr(
        driver, "start_local_workers", lambda *args: start_workers(*args)._replace(shm_fd=None)
    )
    assert answers(LLM(deepseek[0], **options).generate([TOKENS[:99]] * 3, PARAMS)) == expected


def assert_even_shards(folder, config_text, options, max_ratio):
    """Assert that the first and last rank each hold under `max_ratio` of an even share."""
    (folder / "config.json").write_text(config_text)
    options = EngineOptions(**options)
    checkpoint, num_ranks = Checkpoint.read(str(folder), options), options.tensor_parallel_size

    def num_parameters(model):
        return sum(part.num_rows * part.width for weight in model.weights for part in weight.parts)

    even_share = num_parameters(checkpoint.model) / num_ranks
    for rank in (0, num_ranks - 1):
        assert 1 <= num_parameters(checkpoint.model_shard(rank, options)) / even_share < max_ratio


@pytest.mark.parametrize(
    ("config", "options", "max_ratio"),
    [
        (LATENT_CONFIG, ranks(8), 1.02),
        (LATENT_CONFIG, ranks(8, True), 1.02),
        (MOE_CONFIG, ranks(4), 1.01),
        (DENSE_CONFIG, ranks(8), 1.01),
    ],
)
def test_each_rank_holds_about_its_share(tmp_path, config, options, max_ratio):
    assert_even_shards(tmp_path, json.dumps(config), options, max_ratio)


@pytest.mark.parametrize(
    ("name", "options", "max_ratio"),
    [
        ("DeepSeek-R1", ranks(8), 1.02),
        ("DeepSeek-R1", ranks(8, True), 1.02),
        ("Qwen3-30B-A3B", ranks(4), 1.01),
        ("Qwen3-0.6B", ranks(8), 1.01),
    ],
)
def test_each_rank_holds_about_its_share_of_a_published_model(tmp_path, name, options, max_ratio):
    config_text = shared_file(f"data/configs/{name}.json").read_text()
    assert_even_shards(tmp_path, config_text, options, max_ratio)


def test_a_split_that_cannot_work_names_those_that_can(tiny):
    with pytest.raises(LoadError, match=r"6 attention heads over 2 KV heads.*: 1, 2, 6"):
        LLM(tiny, **ranks(4))


def test_a_machine_is_partitioned_along_its_numa_nodes():
    machine = WorkerResources([[n, n + 8] for n in range(8)], num_threads=8, memory_bytes=100)
    second_half = WorkerResources([[4, 12], [5, 13], [6, 14], [7, 15]], 4, 50, 4)
    assert machine.partition(1, 2, num_devices=4) == second_half
    assert [machine.partition(n, 3).num_threads for n in range(3)] == [2, 3, 3]
    assert machine.partition(15, 16) == WorkerResources(machine.cores, 1, 6, 15)
    under_quota = WorkerResources(machine.cores, num_threads=2, memory_bytes=0)
    assert under_quota.partition(0, 2).num_threads == 1


def test_workers_end_with_their_model_and_leave_the_caller_unpinned(tiny):
    earlier_children = set(children(os.getpid()))
    cpus = os.sched_getaffinity(0)
    llm = LLM(tiny, **ranks(2), download_dir=tiny, enable_prefix_caching=None)
    [worker] = set(children(os.getpid())) - earlier_children
    assert os.sched_getaffinity(0) == cpus
    del llm
    gc.collect()
    assert not is_running(worker)


def test_a_rank_that_dies_fails_its_requests_and_the_health_check(tiny):
    with launch("serve", tiny, "--port", 0, "-tp", 6) as (process, server, _):
        workers = children(process.pid)
        stream = server.events(prompt="Hi", max_tokens=2000, ignore_eos=True)
        next(stream)
        os.kill(workers[2], signal.SIGKILL)
        assert "Rank 3 has stopped" in list(stream)[-1]["error"]["message"]
        assert server.fetch("/health")[0] == 503
        assert server.fetch("/v1/completions", {"prompt": "Hi"})[0] == 503
        wait_until(lambda: server.is_idle() and not any(map(is_running, workers)))


def test_nothing_outlives_a_server_that_is_killed(tiny):
    with launch("serve", tiny, "--port", 0, "-tp", 2, "-dp", 2) as (process, server, _):
        replicas = children(process.pid)
        descendants = replicas + [worker for replica in replicas for worker in children(replica)]
        assert len(descendants) == 4
        maps = Path(f"/proc/{descendants[-1]}/maps").read_text()
        assert "/memfd:treadle-ranks" in maps  # it has no name to leave behind
        stream = server.events(prompt="Hi", max_tokens=2000, ignore_eos=True)
        next(stream)
        process.kill()
        wait_until(lambda: not any(map(is_running, descendants)))
        stream.close()
