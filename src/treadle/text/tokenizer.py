"""Converts text to tokens, and each token back to its exact bytes."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from treadle.checkpoint.config import Config
from treadle.checkpoint.files import open_binary
from treadle.checkpoint.gguf.repository import GgufRepository
from treadle.checkpoint.hub import Repository
from treadle.text.tokenizer_config import TokenizerConfig
from treadle.text.tokenizer_json import JsonVocabulary

SENTENCEPIECE_SPACE = "\u2581"
GEMMA_TURN_TOKENS = ("<start_of_turn>", "<|turn>")  # up to Gemma 3, and in Gemma 4


def _byte_alphabet() -> dict[str, int]:
    """Return the byte that each character of a byte-level BPE vocabulary stands for.

    A printable byte is spelt as itself, and the others as characters from U+0100 on.
    """
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = sorted(set(range(256)) - printable)
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


BYTE_ALPHABET = _byte_alphabet()


class Vocabulary(Protocol):
    """The interface to a tokenizer library: either `tokenizers` or `sentencepiece`."""

    size: int
    added_tokens: dict[int, bool]  # ids that are matched whole in a text; True if special
    byte_level: bool  # or else pieces are spelt as SentencePiece does

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return a text's token ids. `add_special_tokens` adds any BOS or EOS of the model's."""

    def id_to_piece(self, token: int) -> str:
        """Return a token as the vocabulary spells it, or an empty string for an unknown id."""

    def piece_to_id(self, piece: str) -> int | None:
        """Return the id of the token that the vocabulary spells so, or None if there is none."""


class Tokenizer:
    """A model's tokenizer, with the settings from its tokenizer_config.json."""

    def __init__(
        self, vocabulary: Vocabulary, settings: dict[str, Any], stop_ids: Iterable[int] = ()
    ) -> None:
        self.vocabulary = vocabulary
        self._stop_ids = list(stop_ids)
        self.settings = settings
        self.named_tokens = TokenizerConfig(settings).named_tokens()
        self.special_ids = {id for id, special in vocabulary.added_tokens.items() if special}
        self.vocab_size = vocabulary.size
        self._bytes_cache: dict[int, bytes] = {}
        # Gemma writes nonsense without its BOS, which some of its tokenizer files do not add.
        is_gemma = bool(self.token_ids(GEMMA_TURN_TOKENS))
        self._required_bos = vocabulary.piece_to_id("<bos>") if is_gemma else None

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """Load a checkpoint's tokenizer from tokenizer.json, or else from tokenizer.model."""
        config = TokenizerConfig.load(folder)
        json_path, model_path = folder / "tokenizer.json", folder / "tokenizer.model"
        if json_path.exists() or not model_path.exists():
            return cls(JsonVocabulary.load(json_path, config), config.settings)
        from treadle.text.tokenizer_sentencepiece import SentencePieceVocabulary

        with open_binary(model_path) as file:
            return cls(
                SentencePieceVocabulary(file.read(), config, str(model_path)), config.settings
            )

    @classmethod
    def of_model(cls, repository: Repository | GgufRepository) -> "Tokenizer":
        """Load the tokenizer in a checkpoint's folder, or in a GGUF file's metadata."""
        if isinstance(repository, Repository):
            return cls.load(repository.folder)
        from treadle.text.tokenizer_gguf import GgufTokenizer

        gguf = GgufTokenizer(Config(repository.header.metadata, repository.files[0].name))
        return cls(gguf.vocabulary, gguf.settings, gguf.stop_ids)

    @classmethod
    def bytewise(cls) -> "Tokenizer":
        """Return a tokenizer with one token per byte, for random weights that come with none."""
        return cls(JsonVocabulary.from_byte_alphabet(BYTE_ALPHABET), {})

    @property
    def eos_ids(self) -> list[int]:
        """Return the id of the settings' `eos_token`, and of any others that end a text."""
        eos = self.vocabulary.piece_to_id(self.named_tokens.get("eos_token", ""))
        return self._stop_ids + ([] if eos is None else [eos])

    def token_ids(self, pieces: Iterable[str]) -> set[int]:
        """Return the ids of those pieces that are single tokens, and ignore the others."""
        return {id for id in map(self.vocabulary.piece_to_id, pieces) if id is not None}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Return a text's token ids. `add_special_tokens` adds any BOS or EOS of the model's."""
        tokens = self.vocabulary.encode(text, add_special_tokens)
        bos = self._required_bos
        if add_special_tokens and bos is not None and tokens[:1] != [bos]:
            return [bos, *tokens]
        return tokens

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds to a text. Ids beyond the vocabulary add none."""
        if token not in self._bytes_cache:
            self._bytes_cache[token] = self._decode_token(token)
        return self._bytes_cache[token]

    def token_text(self, token: int) -> str:
        """Return a token's text for display. One that is not whole characters shows its bytes."""
        raw = self.token_bytes(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _decode_token(self, token: int) -> bytes:
        """Convert a token from the vocabulary's spelling to the bytes that it stands for."""
        piece = self.vocabulary.id_to_piece(token)
        if self.vocabulary.byte_level:
            is_added = token in self.vocabulary.added_tokens
            if not is_added and all(character in BYTE_ALPHABET for character in piece):
                return bytes(BYTE_ALPHABET[character] for character in piece)
        elif byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        elif token not in self.special_ids:
            piece = piece.replace(SENTENCEPIECE_SPACE, " ")
        return piece.encode()
