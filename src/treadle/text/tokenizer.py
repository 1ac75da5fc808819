"""Text to tokens, and each token back to its exact bytes."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from treadle.checkpoint.files import read_json
from treadle.text.tokenizer_json import JsonVocabulary

SENTENCEPIECE_SPACE = "\u2581"


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = sorted(set(range(256)) - printable)
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


BYTE_ALPHABET = _byte_alphabet()


class Vocabulary(Protocol):
    size: int
    added: dict[int, bool]  # tokens that are matched whole in a text, and whether each is special
    byte_level: bool  # or else pieces are spelt as SentencePiece does

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def piece(self, token: int) -> str: ...

    def find(self, piece: str) -> int | None: ...


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, settings: dict[str, Any]) -> None:
        self._vocabulary = vocabulary
        self.settings = settings
        self.named_tokens = _named_tokens(settings)
        self.special_ids = {id for id, special in vocabulary.added.items() if special}
        self.size = vocabulary.size
        self._bytes: dict[int, bytes] = {}

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        path, older = folder / "tokenizer.json", folder / "tokenizer.model"
        if path.exists() or not older.exists():
            return cls(JsonVocabulary.load(path), settings)
        from treadle.text.tokenizer_model import SentencePieceVocabulary

        return cls(SentencePieceVocabulary(older, settings, _named_tokens(settings)), settings)

    @classmethod
    def bytewise(cls) -> "Tokenizer":
        """One token a byte, for random weights that come with nothing but a config."""
        return cls(JsonVocabulary.of_bytes(BYTE_ALPHABET), {})

    @property
    def eos_ids(self) -> list[int]:
        eos = self._vocabulary.find(self.named_tokens.get("eos_token", ""))
        return [] if eos is None else [eos]

    def ids_of(self, pieces: Iterable[str]) -> set[int]:
        """Of those that are single tokens."""
        return {id for id in map(self._vocabulary.find, pieces) if id is not None}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._vocabulary.encode(text, add_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text. Padding ids add nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def token_text(self, token: int) -> str:
        """A name for the token, distinct even where it is only a part of a character."""
        raw = self.token_bytes(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _spell(self, token: int) -> bytes:
        piece = self._vocabulary.piece(token)
        if not self._vocabulary.byte_level:
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            if token not in self.special_ids:
                piece = piece.replace(SENTENCEPIECE_SPACE, " ")
        elif token not in self._vocabulary.added and all(
            letter in BYTE_ALPHABET for letter in piece
        ):
            return bytes(BYTE_ALPHABET[letter] for letter in piece)
        return piece.encode()


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like."""
    named = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in named.items() if isinstance(token, str)}
