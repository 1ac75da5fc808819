"""Whether an engine drafts, and with which network."""

import logging
from dataclasses import replace
from typing import NamedTuple

from treadle.backends.base import Backend, weight_bytes
from treadle.backends.weights import FLOAT8, TensorSource
from treadle.engine.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.engine.speculation.drafter import SEATS, WINDOW
from treadle.errors import LoadError
from treadle.models.decoder import Decoder
from treadle.models.predictor import Predictor

log = logging.getLogger(__name__)


class Drafting(NamedTuple):
    network: Decoder | Predictor
    source: TensorSource
    bytes: int  # with its cache


def speculates(backend: Backend, options: EngineOptions) -> bool:
    """Unasked, only where it cannot change a token."""
    if options.speculation is None:
        return backend.batch_invariant or bool(options.speculative_model)
    return options.speculation


def read_smaller_model(name: str, options: EngineOptions) -> Checkpoint:
    return Checkpoint.read(name, replace(options, revision=None, hf_overrides=None))


def choose_network(
    backend: Backend,
    model: Decoder,
    source: TensorSource,
    options: EngineOptions,
    vocab_size: int,
    rank: int,
) -> Drafting | None:
    """The ranks share a prediction layer as they do the model. The first has a smaller model."""
    network: Decoder | Predictor
    if name := options.speculative_model:
        if rank:
            return None
        smaller = read_smaller_model(name, options)
        if smaller.model.vision or smaller.model.vocab_size < vocab_size:
            raise LoadError(f"{name} cannot draft: it must be a text model with every token.")
        network, source = smaller.model, smaller.source(options)
    elif model.prediction and speculates(backend, options) and options.load_format != "dummy":
        try:
            network = Predictor(model, model.prediction)
            for part in (part for weight in network.weights for part in weight.parts):
                if source.dtype(part) == FLOAT8:
                    source.scales(part.cut(0, 1))
        except LoadError as error:
            if model.config.count("num_nextn_predict_layers"):
                log.info("No multi-token-prediction layer will draft. %s", error)
            return None
    else:
        return None
    cache = SEATS * WINDOW * backend.token_bytes(network.cache_shape)
    return Drafting(network, source, weight_bytes(backend, network.weights, source) + cache)
