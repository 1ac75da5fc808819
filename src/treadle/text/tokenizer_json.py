"""Reads a vocabulary from tokenizer.json, through the `tokenizers` library."""

import logging
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from treadle.checkpoint.files import read_text
from treadle.errors import LoadError
from treadle.text.tokenizer_config import AddedToken, TokenizerConfig

log = logging.getLogger(__name__)

TEXT_STAGES = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers"}  # and their lists


class JsonVocabulary:
    """Implements Vocabulary with Hugging Face's `tokenizers` library."""

    def __init__(
        self, backend: tokenizers.Tokenizer, config: TokenizerConfig | None = None
    ) -> None:
        config = config or TokenizerConfig({})
        backend.no_truncation()  # a tokenizer.json may ask for either
        backend.no_padding()
        backend.encode_special_tokens = config.get_bool("split_special_tokens")
        self._backend = backend
        # The library numbers new tokens in a row, and the config may leave gaps.
        self._config_ids: dict[int, int] = {}  # by the library's id, where they differ
        self._add_tokens(config)
        self._library_ids = {id: library_id for library_id, id in self._config_ids.items()}
        self.added_tokens = {
            self._config_ids.get(id, id): token.special
            for id, token in backend.get_added_tokens_decoder().items()
        }
        self.size: int = max(backend.get_vocab_size(False), max(self.added_tokens, default=0) + 1)
        decoder_types = list(_decoder_types(backend))
        self.byte_level = "ByteLevel" in decoder_types
        if not (self.byte_level or "Metaspace" in decoder_types or "ByteFallback" in decoder_types):
            raise LoadError("Only byte-level and SentencePiece tokenizers are supported.")

        probe = backend.encode("a")  # to see what the post-processor puts around a text
        num_before = len(list(takewhile(lambda source: source is None, probe.sequence_ids)))
        after = probe.ids[num_before + probe.sequence_ids.count(0) :]
        self._prefix_ids = config.edge_ids("bos", probe.ids[:num_before], self.piece_to_id)
        self._suffix_ids = config.edge_ids("eos", after, self.piece_to_id)

    @classmethod
    def load(cls, path: Path, config: TokenizerConfig) -> "JsonVocabulary":
        """Load a tokenizer.json. Raises LoadError if it is invalid or of an unsupported kind."""
        return cls(load_backend(path, config), config)

    @classmethod
    def from_byte_alphabet(cls, alphabet: dict[str, int]) -> "JsonVocabulary":
        """Return a byte-level vocabulary with one token for each byte, and no merges."""
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return cls(backend)

    def _add_tokens(self, config: TokenizerConfig) -> None:
        """Add the config's tokens that tokenizer.json lacks, and take its flags for the others."""
        backend = self._backend
        known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        special_tokens = config.special_tokens()
        special_pieces = {token.content for token in special_tokens}
        changes: dict[str, tokenizers.AddedToken] = {}
        new_ids: dict[str, int] = {}
        for id, token in config.added_tokens(known.__contains__).items():
            if backend.token_to_id(token.content) is None:
                if (owner := backend.id_to_token(id)) is not None:
                    problem = "Token %d is %r in tokenizer.json, so it cannot be added as %r"
                    log.warning(problem, id, owner, token.content)
                    continue
                new_ids[token.content] = id
            if (added := _library_token(token)) != known.get(token.content):
                added.special |= token.content in special_pieces
                changes[token.content] = added
        for token in special_tokens:
            if token.content not in known and token.content not in changes:
                changes[token.content] = _library_token(token)
                if backend.token_to_id(token.content) is None and new_ids:
                    new_ids[token.content] = max(new_ids.values()) + 1
        if changes:
            backend.add_tokens(list(changes.values()))
        for piece, id in new_ids.items():
            library_id = backend.token_to_id(piece)
            if library_id is not None and library_id != id:
                self._config_ids[library_id] = id

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=False)
        tokens: list[int] = encoding.ids
        if self._config_ids:
            tokens = [self._config_ids.get(id, id) for id in tokens]
        return self._prefix_ids + tokens + self._suffix_ids if add_special_tokens else tokens

    def id_to_piece(self, token: int) -> str:
        if token in self._config_ids and token not in self._library_ids:
            return ""  # it is in a gap
        return self._backend.id_to_token(self._library_ids.get(token, token)) or ""

    def piece_to_id(self, piece: str) -> int | None:
        token: int | None = self._backend.token_to_id(piece)
        return None if token is None else self._config_ids.get(token, token)


def load_backend(path: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """Load a tokenizer.json as the library's object. Raises LoadError if it is invalid."""
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(_with_prefix_space(text, config))
    except LoadError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise LoadError(f"{path} is not a valid tokenizer: {error}.") from None


def _library_token(token: AddedToken) -> tokenizers.AddedToken:
    """Return an added token as the library's class."""
    fields = msgspec.structs.asdict(token)
    return tokenizers.AddedToken(
        **{key: value for key, value in fields.items() if value is not None}
    )


def _with_prefix_space(text: str, config: TokenizerConfig) -> str:
    """Return a tokenizer.json that puts a space before a text only where the config says to.

    In SentencePiece's style, `legacy` says whether a space also follows each added token.
    """
    if not (config.has("add_prefix_space") or config.has("legacy")):
        return text
    parts: dict[str, Any] = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    steps = {}
    for stage, key in TEXT_STAGES.items():
        step = msgspec.json.decode(parts.get(stage, b"null"))
        steps[stage] = step.get(key, [step]) if step else []

    match steps["normalizer"], steps["pre_tokenizer"]:
        case _, [{"type": "ByteLevel", "add_prefix_space": is_added} as step]:
            step["add_prefix_space"] = config.get_bool("add_prefix_space", is_added)
        case _, [*_, {"type": "Metaspace"} as step]:
            scheme = "always" if step.pop("add_prefix_space", True) else "never"  # its older form
            step["prepend_scheme"] = _prepend_scheme(step.get("prepend_scheme", scheme), config)
        case [{"type": "Prepend", "prepend": space}, *others], []:
            if (scheme := _prepend_scheme("always", config)) == "always":
                return text
            step = {"type": "Metaspace", "replacement": space, "split": False}
            steps = {"normalizer": others, "pre_tokenizer": [step | {"prepend_scheme": scheme}]}
        case _:
            return text
    for stage, key in TEXT_STAGES.items():
        parts[stage] = {"type": "Sequence", key: steps[stage]} if steps[stage] else None
    return msgspec.json.encode(parts).decode()


def _prepend_scheme(scheme: str, config: TokenizerConfig) -> str:
    """Return where a space goes: "always", "first" or "never". `scheme` is tokenizer.json's."""
    if not config.get_bool("add_prefix_space", scheme != "never"):
        return "never"
    return "always" if config.get_bool("legacy", scheme == "always") else "first"


def _decoder_types(backend: tokenizers.Tokenizer) -> Iterator[str]:
    """Yield the type name of a tokenizer's decoder, and of every decoder nested in it."""
    pending = [msgspec.json.decode(backend.decoder.__getstate__())] if backend.decoder else []
    while pending:
        decoder = pending.pop()
        pending += decoder.get("decoders", [])
        yield decoder["type"]
