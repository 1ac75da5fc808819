"""Loads a model in this process, with any other ranks that it needs."""

import logging
import weakref
from dataclasses import replace
from pathlib import Path

from treadle.cluster.block_files import BlockFiles
from treadle.cluster.fingerprint import exact_marks, fingerprint
from treadle.cluster.handover import Handover
from treadle.cluster.options import ClusterOptions
from treadle.cluster.peers import Peers
from treadle.cluster.prompt_cache import PromptCache
from treadle.engine.checkpoint import Checkpoint
from treadle.engine.engine import Engine
from treadle.engine.loader import load_engine
from treadle.engine.messages import Service
from treadle.engine.options import EngineOptions
from treadle.engine.ranks import Ranks
from treadle.engine.seat import Seat
from treadle.engine.speculation.choice import read_smaller_model
from treadle.engine.thread import EngineThread
from treadle.errors import LoadError
from treadle.frontend import Frontend, read_frontend
from treadle.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TRANSIT_SHARE = 0.1  # of the machine's memory, for blocks on their way into or out of the cache


def load(
    model: str, options: EngineOptions, chat_template: str | None = None
) -> tuple[Frontend, Engine]:
    return _load(Checkpoint.read(model, options), options, chat_template, None)


def _load(
    checkpoint: Checkpoint, options: EngineOptions, chat_template: str | None, seat: Seat | None
) -> tuple[Frontend, Engine]:
    """Reads the small files first, so that a fault in one shows before the weights load."""
    frontend = read_frontend(checkpoint, options, chat_template)
    if (name := options.speculative_model) and options.load_format != "dummy":
        _check_tokens(frontend.tokenizer, name, options)
    if options.tensor_parallel_size == 1:
        engine, length = load_engine(checkpoint, options, frontend.tokenizer.size, Ranks(seat))
    else:
        engine, length = _lead(checkpoint, options, frontend.tokenizer.size, seat)
    return replace(frontend, max_model_len=length), engine


def _check_tokens(own: Tokenizer, name: str, options: EngineOptions) -> None:
    """Special tokens may differ, as between a model and one that was distilled into its kin."""
    other = Tokenizer.load(read_smaller_model(name, options).repository.folder)
    common = set(range(min(own.size, other.size))) - own.special_ids - other.special_ids
    if sum(own.token_bytes(id) != other.token_bytes(id) for id in common) > len(common) // 100:
        raise LoadError(f"{name} cannot draft for this model: its tokenizer is another.")


def load_service(
    model: str,
    options: EngineOptions,
    chat_template: str | None,
    cluster: ClusterOptions,
    replica: int = 0,
    seat: Seat | None = None,
) -> tuple[Frontend, Service]:
    if cluster.prompt_cache_dir and not options.enable_prefix_caching:
        raise LoadError("--prompt-cache-dir needs the prefix cache.")
    own, count = seat or Seat.whole(), options.tensor_parallel_size
    on_ray = count > 1 and options.distributed_executor_backend == "ray"

    def find_peers(card: int, count: int) -> Peers:
        return Peers.of(cluster, replica, range(card, card + count), options.device)

    peers = find_peers(own.card, count) if cluster.kv_role and not on_ray else None
    checkpoint = Checkpoint.read(model, options)
    frontend, engine = _load(checkpoint, options, chat_template, seat)
    service: Service = EngineThread(engine)
    if not (cluster.prompt_cache_dir or cluster.kv_role):
        return frontend, service
    backend, most_bytes = engine.runner.backend, int(own.memory * TRANSIT_SHARE)
    marks = fingerprint(checkpoint, options, backend)
    if cluster.prompt_cache_dir:
        folder, size = Path(cluster.prompt_cache_dir).expanduser(), cluster.prompt_cache_size
        files = BlockFiles(
            folder, int(size * 2**30), marks | exact_marks(checkpoint, options, backend)
        )
        service = PromptCache(service, engine, most_bytes, files)
        log.info("Prompts are kept in %s, up to %g GiB", folder, size)
    if cluster.kv_role:
        peers = peers or find_peers((engine.runner.ranks.seat or own).card, 1)  # as Ray has chosen
        service = Handover(service, engine, most_bytes, cluster, peers, marks)
    return frontend, service


def _lead(
    checkpoint: Checkpoint, options: EngineOptions, vocab_size: int, seat: Seat | None
) -> tuple[Engine, int]:
    from treadle.cluster.leader import Leader

    checkpoint.part(0, options)  # a split that cannot work is refused before any rank starts
    name = checkpoint.repository.name
    name = str(folder.absolute()) if (folder := Path(name).expanduser()).is_dir() else name
    leader = Leader(name, options, vocab_size, seat)
    log.info("%d ranks share the model. The first has:", options.tensor_parallel_size)
    try:
        with leader.seat.borrowed():
            engine, length = load_engine(checkpoint, options, vocab_size, leader)
    except BaseException:
        leader.close()
        raise
    leader.ready()
    weakref.finalize(engine, leader.close)
    return engine, length
