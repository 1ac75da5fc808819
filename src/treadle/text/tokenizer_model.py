"""A vocabulary from SentencePiece's tokenizer.model, with the tokens that the configs add to it."""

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


def _load(path: Path, spaced: bool) -> Any:
    try:
        proto = path.read_bytes() + (b"" if spaced else NO_LEADING_SPACE)
        processor = sentencepiece.SentencePieceProcessor(model_proto=proto)
        processor.encode("a")  # an empty file fails only here
    except (OSError, RuntimeError, ValueError):
        raise LoadError(f"{path} is not a valid SentencePiece model.") from None
    return processor


class SentencePieceVocabulary:
    """Implements Vocabulary."""

    byte_level = False

    def __init__(self, path: Path, settings: Mapping[str, Any], named: Mapping[str, str]) -> None:
        config = Config(settings, str(path.with_name("tokenizer_config.json")))
        # Whether a space goes before the text, and before each part that follows a special token.
        spaced = config.flag("add_prefix_space", True)
        self._first = _load(path, spaced)
        self._later = _load(path, spaced and config.flag("legacy", True))

        count = self._first.get_piece_size()
        self._pieces = dict(enumerate(self._first.id_to_piece(list(range(count)))))
        self.added = {id: True for id in range(count) if self._first.is_control(id)}
        listed = Config(
            read_json(path.with_name("added_tokens.json"), optional=True), "added_tokens.json"
        )
        for piece in listed.keys:
            self._add(listed.count(piece), piece, special=False)
        described = config.section("added_tokens_decoder")
        for id in filter(str.isdecimal, described.keys):
            token = described.section(id)
            self._add(int(id), token.get("content", str), special=token.flag("special"))
        self._ids = {piece: id for id, piece in self._pieces.items()}
        extra = [
            own
            for own in config.get("additional_special_tokens", list[Any], [])
            if isinstance(own, str)
        ]
        self.added |= {
            self._ids[own]: True for own in (*named.values(), *extra) if own in self._ids
        }
        self.size = max(self._pieces) + 1

        whole = sorted(
            filter(None, map(self._pieces.__getitem__, self.added)), key=len, reverse=True
        )
        self._whole_tokens = re.compile(f"({'|'.join(map(re.escape, whole)) or '(?!)'})")
        # Llama's class starts a text with BOS unless told not to. ERNIE's never does.
        starts = config.flag("add_bos_token", "Ernie" not in config.get("tokenizer_class", str, ""))
        bos, eos = (
            self._ids.get(named.get(*pair))
            for pair in (("bos_token", "<s>"), ("eos_token", "</s>"))
        )
        self._before = [bos] if starts and bos is not None else []
        self._after = [eos] if config.flag("add_eos_token") and eos is not None else []

    def _add(self, token: int, piece: str, *, special: bool) -> None:
        self._pieces[token] = piece
        self.added[token] = special or self.added.get(token, False)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        first, *rest = self._whole_tokens.split(text)
        tokens: list[int] = self._first.encode(first)
        for whole, following in zip(rest[::2], rest[1::2], strict=True):
            tokens += [self._ids[whole], *self._later.encode(following)]
        return self._before + tokens + self._after if add_special_tokens else tokens

    def piece(self, token: int) -> str:
        return str(self._pieces.get(token, ""))

    def find(self, piece: str) -> int | None:
        return self._ids.get(piece)
