"""Text to tokens, and each token back to its exact bytes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from treadle.checkpoint.files import read_json, read_text
from treadle.errors import LoadError

SENTENCEPIECE_SPACE = "\u2581"


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = sorted(set(range(256)) - printable)
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
        backend.no_truncation()  # a tokenizer.json may ask for either
        backend.no_padding()
        self._backend = backend
        self.settings = settings
        self._bytes: dict[int, bytes] = {}

        self._added = backend.get_added_tokens_decoder()
        self.special_ids = {id for id, token in self._added.items() if token.special}
        self.size: int = max(backend.get_vocab_size(False), max(self._added, default=0) + 1)

        steps = list(_decoder_steps(backend))
        self._byte_level = "ByteLevel" in steps
        if not (self._byte_level or "Metaspace" in steps or "ByteFallback" in steps):
            raise LoadError("Only byte-level and SentencePiece tokenizers are supported.")

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        path = folder / "tokenizer.json"
        text = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise LoadError(f"{path} is not a valid tokenizer: {error}.") from None
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        return cls(backend, settings | read_json(folder / "tokenizer_config.json", optional=True))

    @classmethod
    def bytewise(cls) -> "Tokenizer":
        """One token a byte, for random weights that come with nothing but a config."""
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(BYTE_ALPHABET, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return cls(backend, {})

    @property
    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and the like."""
        named = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self.settings.items()
            if name.endswith("_token")
        }
        return {name: token for name, token in named.items() if isinstance(token, str)}

    @property
    def eos_ids(self) -> list[int]:
        eos = self._backend.token_to_id(self.named_tokens.get("eos_token", ""))
        return [] if eos is None else [eos]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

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
        piece: str = self._backend.id_to_token(token) or ""
        if not self._byte_level:
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            if token not in self.special_ids:
                piece = piece.replace(SENTENCEPIECE_SPACE, " ")
        elif token not in self._added and all(letter in BYTE_ALPHABET for letter in piece):
            return bytes(BYTE_ALPHABET[letter] for letter in piece)
        return piece.encode()


def _decoder_steps(backend: tokenizers.Tokenizer) -> Iterator[str]:
    pending = [msgspec.json.decode(backend.decoder.__getstate__())] if backend.decoder else []
    while pending:
        step = pending.pop()
        pending += step.get("decoders", [])
        yield step["type"]
