"""Reads a vocabulary from tokenizer.json, through the `tokenizers` library."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import tokenizers

from treadle.checkpoint.files import read_text
from treadle.errors import LoadError


class JsonVocabulary:
    """Implements Vocabulary with Hugging Face's `tokenizers` library."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()  # a tokenizer.json may ask for either
        backend.no_padding()
        self._backend = backend
        self.added_tokens = {
            id: token.special for id, token in backend.get_added_tokens_decoder().items()
        }
        self.size: int = max(backend.get_vocab_size(False), max(self.added_tokens, default=0) + 1)
        decoder_types = list(_decoder_types(backend))
        self.byte_level = "ByteLevel" in decoder_types
        if not (self.byte_level or "Metaspace" in decoder_types or "ByteFallback" in decoder_types):
            raise LoadError("Only byte-level and SentencePiece tokenizers are supported.")

    @classmethod
    def load(cls, path: Path) -> "JsonVocabulary":
        """Load a tokenizer.json. Raises LoadError if it is invalid or of an unsupported kind."""
        text = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise LoadError(f"{path} is not a valid tokenizer: {error}.") from None
        return cls(backend)

    @classmethod
    def from_byte_alphabet(cls, alphabet: dict[str, int]) -> "JsonVocabulary":
        """Return a byte-level vocabulary with one token for each byte, and no merges."""
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return cls(backend)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def id_to_piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def piece_to_id(self, piece: str) -> int | None:
        token: int | None = self._backend.token_to_id(piece)
        return token


def _decoder_types(backend: tokenizers.Tokenizer) -> Iterator[str]:
    """Yield the type name of a tokenizer's decoder, and of every decoder nested in it."""
    pending = [msgspec.json.decode(backend.decoder.__getstate__())] if backend.decoder else []
    while pending:
        decoder = pending.pop()
        pending += decoder.get("decoders", [])
        yield decoder["type"]
