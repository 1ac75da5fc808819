"""The flags of every command that loads a model."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any, get_type_hints

import msgspec
import typer

from treadle.engine.engine import Engine
from treadle.engine.options import EngineOptions, Json
from treadle.frontend import Frontend
from treadle.launch import load_model

VARIABLES = {"skip_warmup": "VLLM_SKIP_WARMUP", "device": "TREADLE_DEVICE"}
HELP = {
    "revision": "A branch, tag or commit on the hub.",
    "download_dir": "Where hub files are kept. Default: the Hugging Face cache.",
    "hf_overrides": "JSON to lay over config.json.",
    "generation_config": "Sampling defaults: auto is the model's, vllm none. Or a folder.",
    "override_generation_config": "JSON to lay over those defaults.",
    "default_chat_template_kwargs": "The chat template's variables, unless a request sets them.",
    "reasoning_parser": "Overrides what the chat template implies. none turns it off.",
    "tool_call_parser": "Overrides what the chat template implies. none turns it off.",
    "dtype": "bfloat16, float16 or float32. auto is the checkpoint's, or on a device its own.",
    "quantization": "int16, int8 or int4: quantise the weights as they load.",
    "kv_cache_dtype": "auto, float16, int16 or int8, which holds about twice the tokens.",
    "load_format": "auto or safetensors; dummy makes random weights from config.json alone.",
    "max_model_len": "The most tokens of prompt and answer. Default: the model's context.",
    "max_num_seqs": "The most requests that run at once.",
    "max_num_batched_tokens": "The most tokens in a step. Longer prompts are read in chunks.",
    "prefill_chunk_ms": "While answers are streaming, size a prompt's chunks to take this long.",
    "block_size": "Tokens in a KV block: a multiple of 16.",
    "num_gpu_blocks_override": "KV blocks. Default: half of the memory that the weights leave.",
    "enable_prefix_caching": "Reuse the KV blocks of prompts that start alike.",
    "speculation": "Draft tokens, and check several in a step. Default: on, except with PyTorch.",
    "speculative_model": "A smaller model with the same tokenizer, to draft with.",
    "num_speculative_tokens": "The most tokens to draft for a request in a step.",
    "max_image_tokens": "Shrink larger images to this many tokens.",
    "allowed_media_domains": "Hosts that images may be fetched from.",
    "threads": "For each rank. Default: its share of the cores that this process may use.",
    "profile": "Whenever the engine falls idle, log where its time went.",
    "backend": "cpu is Treadle's own kernels, and torch is PyTorch. auto follows --device.",
    "device": "auto, cpu, cuda, xpu, hpu or npu. Default: cpu, or auto with --backend torch.",
    "graph_mode": "auto is the device's own way; padded only fixes shapes; compile compiles them.",
    "enforce_eager": "Neither capture graphs nor compile.",
    "skip_warmup": "Compile or capture each shape when a request first needs it.",
    "fp8_activations": "For an FP8 checkpoint on a device: auto, none, dynamic or static.",
    "experts": "On a device: auto, masked (all experts take all tokens) or routed.",
    "gpu_memory_utilization": "The share of a card's memory to use.",
    "tensor_parallel_size": "Ranks that share the model: processes, or cards.",
    "enable_expert_parallel": "Give each rank whole experts, in place of a part of each.",
    "distributed_executor_backend": "mp starts the ranks on this machine; ray, on a Ray cluster.",
}


@dataclass(frozen=True)
class ModelFlags:
    name: str
    options: EngineOptions
    chat_template: str | None

    def load(self) -> tuple[Frontend, Engine]:
        return load_model(self.name, self.options, self.chat_template)


def takes_model(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a ModelFlags, with the flags that make one."""

    @functools.wraps(command)
    def wrapper(
        name: str | None, model: str | None, chat_template: str | None, **flags: Any
    ) -> None:
        if not (chosen := name or model) or (name and model):
            raise typer.BadParameter("Name one model: a hub name or a folder.", param_hint="MODEL")
        options = EngineOptions(**{option: flags.pop(option) for option in HELP})
        command(ModelFlags(chosen, options, chat_template), **flags)

    kinds = get_type_hints(EngineOptions)
    _, *own = inspect.signature(command).parameters.values()
    parameters = [
        _parameter("name", typer.Argument(metavar="MODEL", help="A hub name or a folder.")),
        *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own),
        _parameter("model", _option("The same as MODEL.")),
        _parameter("chat_template", _option("A Jinja file, or its text, to replace the model's.")),
        *(_field(field.name, kinds[field.name], field.default) for field in fields(EngineOptions)),
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _field(name: str, kind: Any, default: object) -> inspect.Parameter:
    if kind == Json | None:
        return _parameter(name, _option(HELP[name], parser=_json_object, metavar="JSON"), Any)
    return _parameter(name, _option(HELP[name], envvar=VARIABLES.get(name)), kind, default)


def _json_object(text: str) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError as error:
        raise typer.BadParameter(f"It must be a JSON object. {error}") from None


def _option(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Model", **more)


def _parameter(
    name: str, info: Any, kind: Any = str | None, default: object = None
) -> inspect.Parameter:
    place = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, place, default=default, annotation=Annotated[kind, info])
