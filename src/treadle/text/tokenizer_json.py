"""A vocabulary from tokenizer.json."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import tokenizers

from treadle.checkpoint.files import read_text
from treadle.errors import LoadError


class JsonVocabulary:
    """Implements Vocabulary."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()  # a tokenizer.json may ask for either
        backend.no_padding()
        self._backend = backend
        self.added = {id: token.special for id, token in backend.get_added_tokens_decoder().items()}
        self.size: int = max(backend.get_vocab_size(False), max(self.added, default=0) + 1)
        steps = list(_decoder_steps(backend))
        self.byte_level = "ByteLevel" in steps
        if not (self.byte_level or "Metaspace" in steps or "ByteFallback" in steps):
            raise LoadError("Only byte-level and SentencePiece tokenizers are supported.")

    @classmethod
    def load(cls, path: Path) -> "JsonVocabulary":
        text = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise LoadError(f"{path} is not a valid tokenizer: {error}.") from None
        return cls(backend)

    @classmethod
    def of_bytes(cls, alphabet: dict[str, int]) -> "JsonVocabulary":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return cls(backend)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def find(self, piece: str) -> int | None:
        token: int | None = self._backend.token_to_id(piece)
        return token


def _decoder_steps(backend: tokenizers.Tokenizer) -> Iterator[str]:
    pending = [msgspec.json.decode(backend.decoder.__getstate__())] if backend.decoder else []
    while pending:
        step = pending.pop()
        pending += step.get("decoders", [])
        yield step["type"]
