"""Compares LoRA adapters with PEFT, and tests them together with the other features."""

import shutil
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from dialects import BODIES, post
from gguf_files import save_gguf, save_quantized_and_twin
from helpers import PADDED, PASSAGE, TORCH, always_draft, edit_json
from safetensors.torch import load_file, save_file
from serving import StepGate, launch, serve
from test_handover import BODY, BOTH, DECODE, FALLBACKS, num_cached_tokens, run_prefill
from test_invariance import PARAMS, answers
from test_prompt_cache import finish_saving_on_stop, serve_once  # noqa: F401 (a fixture)
from tiny_models import GEMMA4_E2B, save_tiny

from treadle import LLM, LoadError, LoRARequest, RequestError, SamplingParams
from treadle.backends.torch.devices.cpu import Cpu
from treadle.cli.chat import _load_responder
from treadle.cli.flags import ModelFlags
from treadle.engine.options import EngineOptions

TOKENS = np.random.default_rng(0).integers(0, 256, 70).tolist()
PRECISE = {"arithmetic": "float32", "kv_cache_dtype": "int16"}
SETTINGS = {
    "all": {"r": 5, "lora_alpha": 7, "target_modules": "all-linear"},
    "qv": {"r": 20, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "patterns": {
        "r": 4,
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "layers_to_transform": [0, 2],
        "rank_pattern": {"up_proj": 33},
        "alpha_pattern": {r"layers\.2\..*down_proj": 1},
    },
}
A_NAME = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def load_reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    )


def save_adapter(model, folder, seed=0, **settings):
    """Save a random adapter with PEFT, and return the model that PEFT makes of the two."""
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(load_reference(model), peft.LoraConfig(**settings))
    for name, tensor in adapted.state_dict().items():
        if "lora_B" in name:
            tensor.normal_(0, 0.15)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def expected_logprobs(reference):
    with torch.no_grad():
        logits = reference(torch.tensor([TOKENS])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]].numpy()


def requests(names):
    return [name and LoRARequest(name, 1, "") for name in names]


def logprobs(llm, *names):
    """Score TOKENS under each adapter in one batch. None stands for the base model."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    outputs = llm.generate([TOKENS] * len(names), params, lora_request=requests(names))
    pairs = (zip(output.prompt_logprobs[1:], TOKENS[1:], strict=True) for output in outputs)
    return np.array([[entries[token].logprob for entries, token in pair] for pair in pairs])


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Return the option that loads three adapters, and PEFT's logprobs for the base and each."""
    folder, expected = (
        tmp_path_factory.mktemp("adapters"),
        [expected_logprobs(load_reference(tiny))],
    )
    for seed, (name, settings) in enumerate(SETTINGS.items()):
        expected.append(expected_logprobs(save_adapter(tiny, folder / name, seed, **settings)))
        assert np.abs(expected[-1] - expected[0]).mean() > 0.1
    return [f"{name}={folder / name}" for name in SETTINGS], np.array(expected)


@pytest.fixture
def adapter_copy(adapters, tmp_path):
    return shutil.copytree(adapters[0][0].partition("=")[2], tmp_path / "adapter")


@pytest.mark.parametrize(
    "options",
    [PRECISE, TORCH, PADDED, PRECISE | {"tensor_parallel_size": 2}],
    ids=["cpu", "torch", "padded", "ranks"],
)
def test_a_mixed_batch_matches_peft(tiny, adapters, options):
    llm = LLM(tiny, lora_modules=adapters[0], **options)
    np.testing.assert_allclose(logprobs(llm, None, *SETTINGS), adapters[1], atol=0.003)


def test_torch_compile_traces_the_adapters(tiny, adapters, monkeypatch):
    monkeypatch.setattr(Cpu, "compiler", "eager")
    llm = LLM(tiny, lora_modules=adapters[0], **PADDED | {"graph_mode": "compile"})
    np.testing.assert_allclose(logprobs(llm, None, *SETTINGS), adapters[1], atol=0.003)


@pytest.mark.parametrize(
    ("model_type", "settings", "targets"),
    [
        ("qwen2", {}, "all-linear"),
        ("phi3", {}, "all-linear"),
        ("lfm2", {}, "all-linear"),
        ("qwen3_5_text", {}, "all-linear"),
        ("qwen3_next", {}, ["in_proj_qkvz", "in_proj_ba", "q_proj", "shared_expert_gate"]),
        ("qwen3_5_moe_text", {}, r".*shared_expert\.\w+_proj"),
        ("gemma4_text", GEMMA4_E2B, "all-linear"),
        ("granitemoe", {}, ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("deepseek_v3", {}, ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_families_with_fused_or_reordered_rows_match_peft(tmp_path, model_type, settings, targets):
    model = save_tiny(tmp_path / "model", model_type, **settings)
    expected = expected_logprobs(save_adapter(model, tmp_path / "a", r=6, target_modules=targets))
    llm = LLM(model, lora_modules=[f"a={tmp_path / 'a'}"], **PRECISE)
    base, adapted = logprobs(llm, None, "a")
    np.testing.assert_allclose(adapted, expected, atol=0.005)
    assert np.abs(base - expected).mean() > 0.1


def test_an_adapter_applies_to_a_gguf_file_of_mixed_types(tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    model = save_tiny(tmp_path / "model", **wide)
    expected = expected_logprobs(save_adapter(model, tmp_path / "a", **SETTINGS["all"]))
    load = partial(LLM, lora_modules=[f"a={tmp_path / 'a'}"], **PRECISE)
    [floats] = logprobs(load(save_gguf(model, tmp_path / "floats.gguf")), "a")
    np.testing.assert_allclose(floats, expected, atol=0.005)
    quantized, twin = (logprobs(load(path), None, "a") for path in save_quantized_and_twin(model))
    assert np.abs(quantized - twin).mean() < np.abs(twin[0] - twin[1]).mean() / 20


@pytest.mark.parametrize("format", [{}, {"quantization": "int4"}], ids=str)
def test_answers_are_the_same_alone_in_a_crowd_from_the_cache_and_with_drafts(
    tiny, adapters, format
):
    names = [None, *SETTINGS] * 4
    prompts, params = [PASSAGE[: 40 + 9 * (i // 4)] for i in range(16)], (PARAMS * 6)[:16]
    cold = {"enable_prefix_caching": False, "speculation": False, **format}
    engines = {None: LLM(tiny, **cold)}  # each has only its own adapter, or none
    for name, spec in zip(SETTINGS, adapters[0], strict=True):
        engines[name] = LLM(tiny, lora_modules=[spec], **cold)
    alone = [
        answers(engines[name].generate(prompt, own, lora_request=requests([name])))[0]
        for name, prompt, own in zip(names, prompts, params, strict=True)
    ]
    load = partial(LLM, tiny, lora_modules=adapters[0], **format)
    llm, tight = load(threads=5), load(num_gpu_blocks_override=20, max_num_batched_tokens=23)
    drafting = load(speculative_model=str(tiny))
    always_draft(drafting._engine.speculator)
    for engine in llm, llm, tight, drafting:
        assert answers(engine.generate(prompts, params, lora_request=requests(names))) == alone
    assert tight._engine.stats().num_preemptions
    assert drafting._engine.stats().counters["accepted_tokens"]


def test_caches_go_by_an_adapters_values_and_not_by_its_name(
    tiny, adapters, adapter_copy, tmp_path
):
    def restart(model, **modules):
        specs = [f"{name}={path}" for name, path in modules.items()]
        return serve_once(tiny, tmp_path / "cache", BODY | {"model": model}, lora_modules=specs)

    other = adapters[0][1].partition("=")[2]
    expected, _ = restart("a", a=adapter_copy)
    choices, num_cached = restart("b", a=other, b=adapter_copy)
    assert choices == expected and num_cached
    assert restart("a", a=other)[1] == restart("test", a=adapter_copy)[1] == 0
    edit_json(adapter_copy / "adapter_config.json", lora_alpha=8)
    assert restart("a", a=adapter_copy)[1] == 0


def test_a_hand_over_needs_the_same_adapter_on_both_sides(tiny, adapters):
    first_spec, second_spec, third_spec = adapters[0]
    renamed = third_spec.replace("patterns=", "qv=")
    with (
        serve(tiny, kv_options=BOTH, lora_modules=[first_spec, second_spec]) as first,
        serve(tiny, kv_options=DECODE, lora_modules=[renamed, first_spec]) as second,
    ):
        body = BODY | {"model": "all"}
        reply = second.post(**run_prefill(first, body))
        assert num_cached_tokens(reply) and reply["model"] == "all"
        assert reply["choices"] == first.choices(**body) != first.choices(**BODY)
        assert not num_cached_tokens(second.post(**run_prefill(first, BODY | {"model": "qv"})))
        assert second.metrics()[FALLBACKS] == 1


def test_every_dialect_chooses_an_adapter_by_its_model(tiny, adapters):
    with (
        serve(tiny, lora_modules=adapters[0][:2]) as server,
        StepGate(server.engine.runner) as gate,
    ):
        gate.allow(10_000)
        for path in BODIES:
            for name, slot in ("qv", 1), ("test", None), ("all", 0):
                assert post(server, path, {"model": name})[1]["model"] == name
                assert getattr(gate.requests[-1].lora, "slot", None) == slot
        parents = {model.id: model.parent for model in server.client.models.list()}
    assert parents == {"test": None, "all": "test", "qv": "test"}


def test_vllms_launch_line_serves_adapters_from_an_engine_in_another_process(tiny, adapters):
    with (
        launch(
            "serve",
            tiny,
            "--port",
            0,
            "--engine-process",
            "--enable-lora",
            "--lora-modules",
            *adapters[0],
        ) as (_, server, log),
    ):
        body = {"prompt": TOKENS, "max_tokens": 0, "echo": True, "logprobs": 0}
        [choice] = server.choices(model="patterns", **body)
    assert "Adapters: all, qv, patterns" in log and "ignored" not in log
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], adapters[1][3], atol=0.02)


def test_the_terminal_chat_uses_the_first_adapter_or_the_named_one(tiny, adapters):
    settings = {"temperature": 0, "max_tokens": 30}
    model = ModelFlags(str(tiny), EngineOptions(lora_modules=adapters[0]), None)
    default, first, second = (
        [
            delta.tokens[0].id
            for delta in _load_responder(model, name, settings)([{"role": "user", "content": "Hi"}])
        ]
        for name in (None, "all", "qv")
    )
    assert default == first != second


def test_a_script_loads_an_adapter_at_its_first_request(tiny, adapters):
    llm, expected = LLM(tiny, enable_lora=True), LLM(tiny, lora_modules=adapters[0])
    first, second, third = (
        LoRARequest(name, 1, path) for name, path in (spec.split("=") for spec in adapters[0])
    )
    messages, params = [{"role": "user", "content": "Hi"}], PARAMS[0]
    for request in first, None, second, first:
        [output], [wanted] = (
            x.chat(messages, params, lora_request=request) for x in (llm, expected)
        )
        pieces = llm.stream_chat(messages, params, lora_request=request)
        assert output.outputs == wanted.outputs
        assert "".join(piece.outputs[0].text for piece in pieces) == wanted.outputs[0].text

    for error, request, problem in [
        (RequestError, LoRARequest("all", 1, second.lora_path), "Prompt 1: .* needs another name"),
        (RequestError, LoRARequest("new", 1), "Prompt 1: No adapter is called 'new'"),
        (LoadError, LoRARequest("new", 1, str(tiny)), "adapter_config.json"),
    ]:
        with pytest.raises(error, match=problem):
            llm.generate(["a", "b"], lora_request=[None, request])
    with pytest.raises(RequestError, match="2 prompts, but 1 lora_request"):
        llm.stream(["a", "b"], lora_request=[first])
    next(stream := llm.stream("a", params))
    with pytest.raises(RequestError, match="while other calls are running"):
        llm.generate("a", lora_request=third)
    assert list(stream)[-1].finished
    assert llm.generate("a", lora_request=third)[0].finished


def test_pytorchs_file_and_bfloat16_and_vllms_json_are_read(tiny, adapter_copy):
    path = adapter_copy / "adapter_model.safetensors"
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(path).items()}
    save_file({name: tensor.float() for name, tensor in tensors.items()}, path)
    expected = logprobs(LLM(tiny, lora_modules=[f"a={adapter_copy}"]), "a")
    path.unlink()
    torch.save(tensors, adapter_copy / "adapter_model.bin")
    llm = LLM(tiny, lora_modules=[f'{{"name": "a", "path": "{adapter_copy}"}}'])
    np.testing.assert_array_equal(logprobs(llm, "a"), expected)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"use_dora": True}, "use_dora is True, which Treadle does not implement"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters is"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens is"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"a_later_variant": True}, "a_later_variant is True"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"r": 6}, r"its rank is 6, but .*lora_A.weight is \[5, "),
        ({"rank_pattern": {"(": 1}}, "rank_pattern has an invalid regex"),
    ],
)
def test_a_config_that_computes_something_else_is_refused(tiny, adapter_copy, changes, problem):
    edit_json(adapter_copy / "adapter_config.json", **changes)
    with pytest.raises(LoadError, match=problem):
        LLM(tiny, lora_modules=[f"a={adapter_copy}"])


HEAD = "base_model.model.lm_head.lora_{}.weight"


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({A_NAME: None}, "lack .*q_proj.lora_A.weight"),
        ({A_NAME: torch.zeros(5, 85)}, r"for another model: .*q_proj is \[84, 85\], not \[84, 84"),
        ({A_NAME: torch.full((5, 84), torch.nan)}, "adapter 'a'.*q_proj.*NaN"),
        ({"base_model.model.lm_head.weight": torch.zeros(1)}, "runs only lora_A and lora_B"),
        (
            {HEAD.format("A"): torch.zeros(5, 84), HEAD.format("B"): torch.zeros(301, 5)},
            "has lm_head, which is not one of this model's dense layers",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tiny, adapter_copy, changes, problem):
    path = adapter_copy / "adapter_model.safetensors"
    save_file({k: v for k, v in (load_file(path) | changes).items() if v is not None}, path)
    with pytest.raises(LoadError, match=problem):
        LLM(tiny, lora_modules=[f"a={adapter_copy}"])


def test_bad_lists_of_adapters_are_refused(tiny, adapter_copy):
    for specs, problem in [
        ([str(adapter_copy)], "takes NAME=PATH"),
        ([f"a={adapter_copy}"] * 2, "names 'a' twice"),
        ([f"a={adapter_copy}/adapter_config.json"], "is not a folder"),
        ([f"a={tiny}"], "Cannot read .*adapter_config.json"),
    ]:
        with pytest.raises(LoadError, match=problem):
            LLM(tiny, lora_modules=specs)
    with (
        pytest.raises(LoadError, match="'test' names both the model and"),
        serve(tiny, lora_modules=[f"test={adapter_copy}"]),
    ):
        pass
