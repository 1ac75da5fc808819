"""Reads a vocabulary from SentencePiece's tokenizer.model, plus the tokens that configs add."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sentencepiece

from treadle.checkpoint.config import Config
from treadle.checkpoint.files import read_json
from treadle.errors import LoadError

# Appended to a model's protobuf, this overrides normalizer_spec.add_dummy_prefix with false.
NO_LEADING_SPACE = b"\x1a\x02\x18\x00"


def _load_processor(path: Path, add_prefix_space: bool) -> Any:
    """Load a SentencePiece model. Without `add_prefix_space`, it puts no space before a text."""
    try:
        proto = path.read_bytes() + (b"" if add_prefix_space else NO_LEADING_SPACE)
        processor = sentencepiece.SentencePieceProcessor(model_proto=proto)
        processor.encode("a")  # an empty file fails only here
    except (OSError, RuntimeError, ValueError):
        raise LoadError(f"{path} is not a valid SentencePiece model.") from None
    return processor


class SentencePieceVocabulary:
    """Implements Vocabulary with the `sentencepiece` library."""

    byte_level = False

    def __init__(
        self, path: Path, settings: Mapping[str, Any], named_tokens: Mapping[str, str]
    ) -> None:
        config = Config(settings, str(path.with_name("tokenizer_config.json")))
        # One processor encodes the start of a text, and the other each part after an added token.
        # They can differ in whether they put a space first.
        add_prefix_space = config.get_bool("add_prefix_space", True)
        self._first_processor = _load_processor(path, add_prefix_space)
        self._later_processor = _load_processor(
            path, add_prefix_space and config.get_bool("legacy", True)
        )

        num_pieces = self._first_processor.get_piece_size()
        self._pieces = dict(enumerate(self._first_processor.id_to_piece(list(range(num_pieces)))))
        self.added_tokens = {
            id: True for id in range(num_pieces) if self._first_processor.is_control(id)
        }
        added_tokens_file = Config(
            read_json(path.with_name("added_tokens.json"), optional=True), "added_tokens.json"
        )
        for piece in added_tokens_file.keys:
            self._add_token(added_tokens_file.get_non_negative_int(piece), piece, special=False)
        added_tokens_decoder = config.section("added_tokens_decoder")
        for id in filter(str.isdecimal, added_tokens_decoder.keys):
            token = added_tokens_decoder.section(id)
            self._add_token(int(id), token.get("content", str), special=token.get_bool("special"))
        self._ids = {piece: id for id, piece in self._pieces.items()}
        additional = config.get("additional_special_tokens", list[Any], [])
        for piece in (*named_tokens.values(), *additional):
            if isinstance(piece, str) and piece in self._ids:
                self.added_tokens[self._ids[piece]] = True
        self.size = max(self._pieces) + 1

        added_pieces = [self._pieces[id] for id in self.added_tokens if self._pieces[id]]
        added_pieces.sort(key=len, reverse=True)  # so that the longest match wins
        alternatives = "|".join(map(re.escape, added_pieces)) or "(?!)"  # which matches nothing
        self._added_token_pattern = re.compile(f"({alternatives})")

        # Llama's class starts a text with BOS unless told not to. ERNIE's never does.
        is_ernie = "Ernie" in config.get("tokenizer_class", str, "")
        add_bos = config.get_bool("add_bos_token", not is_ernie)
        bos = self._ids.get(named_tokens.get("bos_token", "<s>"))
        eos = self._ids.get(named_tokens.get("eos_token", "</s>"))
        self._prefix_ids = [bos] if add_bos and bos is not None else []
        self._suffix_ids = [eos] if config.get_bool("add_eos_token") and eos is not None else []

    def _add_token(self, token: int, piece: str, *, special: bool) -> None:
        """Register a token that is matched whole in a text. Once special, it stays special."""
        self._pieces[token] = piece
        self.added_tokens[token] = special or self.added_tokens.get(token, False)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        first_part, *rest = self._added_token_pattern.split(text)
        tokens: list[int] = self._first_processor.encode(first_part)
        for added_piece, following in zip(rest[::2], rest[1::2], strict=True):
            tokens += [self._ids[added_piece], *self._later_processor.encode(following)]
        return self._prefix_ids + tokens + self._suffix_ids if add_special_tokens else tokens

    def id_to_piece(self, token: int) -> str:
        return str(self._pieces.get(token, ""))

    def piece_to_id(self, piece: str) -> int | None:
        return self._ids.get(piece)
