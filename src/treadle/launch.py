"""Loads a model in this process: its frontend, its engine, and whatever else the flags ask for.

Ranks and KV connectors are imported only when they are used, so a single local model needs neither.
"""

from dataclasses import replace

from treadle.engine.core import EngineCore
from treadle.engine.engine import Engine
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.loading.draft_model import read_draft_checkpoint
from treadle.engine.loading.loader import load_engine
from treadle.engine.options import EngineOptions
from treadle.engine.process_group import ProcessGroup
from treadle.engine.resources import WorkerResources
from treadle.engine.thread import EngineThread
from treadle.errors import LoadError
from treadle.frontend import Frontend, load_frontend
from treadle.kv_transfer.options import KVTransferOptions
from treadle.text.tokenizer import Tokenizer


def load_model(
    model: str, options: EngineOptions, chat_template: str | None = None
) -> tuple[Frontend, Engine]:
    """Load a model by its folder or hub name, for a caller that steps the engine itself."""
    return _load_checkpoint(Checkpoint.read(model, options), options, chat_template, None)


def load_engine_core(
    model: str,
    options: EngineOptions,
    chat_template: str | None,
    kv_options: KVTransferOptions,
    replica_index: int = 0,
    resources: WorkerResources | None = None,
) -> tuple[Frontend, EngineCore]:
    """Load a model for a server: its engine gets a thread, and any KV connectors around that."""
    connectors = None
    if kv_options.prompt_cache_dir or kv_options.kv_role:
        from treadle.kv_transfer.factory import KVConnectorFactory

        connectors = KVConnectorFactory(kv_options, options, replica_index, resources)
    checkpoint = Checkpoint.read(model, options)
    frontend, engine = _load_checkpoint(checkpoint, options, chat_template, resources)
    core = EngineThread(engine)
    return frontend, connectors.wrap(core, engine, checkpoint) if connectors else core


def _load_checkpoint(
    checkpoint: Checkpoint,
    options: EngineOptions,
    chat_template: str | None,
    resources: WorkerResources | None,
) -> tuple[Frontend, Engine]:
    """Load the frontend and then the engine, so that a faulty small file is refused at once."""
    frontend = load_frontend(checkpoint, options, chat_template)
    vocab_size = frontend.tokenizer.vocab_size
    if (name := options.speculative_model) and options.load_format != "dummy":
        _check_draft_tokenizer(frontend.tokenizer, name, options)
    if options.tensor_parallel_size == 1:
        engine, max_len = load_engine(checkpoint, options, vocab_size, ProcessGroup(resources))
    else:
        from treadle.distributed.driver import load_distributed_engine

        engine, max_len = load_distributed_engine(checkpoint, options, vocab_size, resources)
    return replace(frontend, max_model_len=max_len), engine


def _check_draft_tokenizer(tokenizer: Tokenizer, draft_name: str, options: EngineOptions) -> None:
    """Raise LoadError if the draft model spells over 1% of the ordinary tokens differently.

    Special tokens may differ, as they do between a model and its distillations.
    """
    draft = Tokenizer.of_model(read_draft_checkpoint(draft_name, options).repository)
    tokens = (
        set(range(min(tokenizer.vocab_size, draft.vocab_size)))
        - tokenizer.special_ids
        - draft.special_ids
    )
    num_different = sum(tokenizer.token_bytes(id) != draft.token_bytes(id) for id in tokens)
    if num_different > len(tokens) // 100:
        raise LoadError(f"{draft_name} cannot draft for this model: its tokenizer is another.")
