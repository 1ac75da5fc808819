"""Decides whether an engine speculates, and with which draft model."""

import logging
from dataclasses import replace
from typing import NamedTuple

from treadle.backends.base import Backend, WeightCacheSettings, weight_bytes
from treadle.backends.weights import FLOAT8, TensorSource
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.engine.speculation.draft_model import draft_cache_bytes
from treadle.errors import LoadError
from treadle.layers.decoder import Decoder
from treadle.layers.mtp import MTPLayer

log = logging.getLogger(__name__)

MTP_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


class DraftModel(NamedTuple):
    """Holds a draft model that has been chosen and is yet to be loaded."""

    model: Decoder | MTPLayer
    source: TensorSource
    num_bytes: int  # of its weights and its KV cache
    weight_cache: WeightCacheSettings | None


def is_speculation_enabled(backend: Backend, options: EngineOptions) -> bool:
    """Return whether to speculate. By default that is only where it cannot change a token."""
    if options.speculation is None:
        return backend.batch_invariant or bool(options.speculative_model)
    return options.speculation


def read_draft_checkpoint(name: str, options: EngineOptions) -> Checkpoint:
    """Read the draft model's checkpoint, without a tower or the served model's overrides."""
    options = replace(options, revision=None, hf_overrides=None, lora_modules=None)
    return Checkpoint.read(name, replace(options, language_model_only=True))


def choose_draft_model(
    backend: Backend,
    checkpoint: Checkpoint,
    model: Decoder,
    source: TensorSource,
    options: EngineOptions,
    vocab_size: int,
    rank: int,
) -> DraftModel | None:
    """Return this rank's draft model: `--speculative-model`, the checkpoint's MTP layer, or none.

    An MTP layer is sharded as `model` is. A separate draft model runs on the first rank alone.
    """
    draft_model: Decoder | MTPLayer
    if name := options.speculative_model:
        if rank:
            return None
        checkpoint = read_draft_checkpoint(name, options)
        if checkpoint.model.vision or checkpoint.model.vocab_size < vocab_size:
            raise LoadError(f"{name} cannot draft: it must be a text model with every token.")
        checkpoint = checkpoint.with_stored_head(options)
        draft_model, source = checkpoint.model, checkpoint.tensor_source(options)
    elif (
        model.mtp_spec
        and is_speculation_enabled(backend, options)
        and options.load_format != "dummy"
    ):
        try:
            draft_model = MTPLayer(model, model.mtp_spec)
            for part in (part for weight in draft_model.weights for part in weight.parts):
                if source.dtype(part) == FLOAT8:  # each of these calls raises for a missing tensor
                    source.scales(part.slice_rows(0, 1))
        except LoadError as error:
            if any(map(model.config.get_non_negative_int, MTP_COUNT_KEYS)):
                log.info("No multi-token-prediction layer will draft. %s", error)
            return None
    else:
        return None
    cache_bytes = draft_cache_bytes(backend, draft_model.caches)
    num_bytes = weight_bytes(backend, draft_model.weights, source) + cache_bytes
    return DraftModel(draft_model, source, num_bytes, checkpoint.weight_cache(options))
