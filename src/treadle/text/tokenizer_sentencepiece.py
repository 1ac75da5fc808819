"""Reads a vocabulary from SentencePiece's tokenizer.model, plus the tokens that configs add."""

import re
from typing import Any

import sentencepiece

from treadle.errors import LoadError
from treadle.text.tokenizer_config import AddedToken, TokenizerConfig

# Appended to a model's protobuf, this overrides normalizer_spec.add_dummy_prefix with false.
NO_LEADING_SPACE = b"\x1a\x02\x18\x00"


def _load_processor(proto: bytes, origin: str, add_prefix_space: bool) -> Any:
    """Load a SentencePiece model. Without `add_prefix_space`, it puts no space before a text."""
    try:
        proto += b"" if add_prefix_space else NO_LEADING_SPACE
        processor = sentencepiece.SentencePieceProcessor(model_proto=proto)
        processor.encode("a")  # an empty file fails only here
    except (RuntimeError, ValueError):
        raise LoadError(f"{origin} is not a valid SentencePiece model.") from None
    return processor


class SentencePieceVocabulary:
    """Implements Vocabulary with the `sentencepiece` library.

    `proto` is the content of a tokenizer.model, and `origin` names that in errors.
    """

    byte_level = False

    def __init__(self, proto: bytes, config: TokenizerConfig, origin: str) -> None:
        # One processor encodes the start of a text, and the other each part after an added token.
        # They can differ in whether they put a space first.
        add_prefix_space = config.get_bool("add_prefix_space", True)
        self._first_processor = _load_processor(proto, origin, add_prefix_space)
        self._later_processor = _load_processor(
            proto, origin, add_prefix_space and config.get_bool("legacy", True)
        )

        num_pieces = self._first_processor.get_piece_size()
        self._pieces = dict(enumerate(self._first_processor.id_to_piece(list(range(num_pieces)))))
        control_ids = set(filter(self._first_processor.is_control, range(num_pieces)))
        added = {id: AddedToken(self._pieces[id]) for id in control_ids}
        added |= config.added_tokens(is_known=lambda piece: False)
        self._pieces |= {id: token.content for id, token in added.items()}
        self._ids = {piece: id for id, piece in self._pieces.items()}
        special_ids = control_ids | {id for id, token in added.items() if token.special}
        for token in config.special_tokens():
            if (id := self._ids.get(token.content)) is not None:
                added.setdefault(id, token)
                special_ids.add(id)
        self.added_tokens = {id: id in special_ids for id in added}
        self.size = max(self._pieces) + 1

        split_ids = special_ids if config.get_bool("split_special_tokens") else set()
        self._matched = {token.content: token for id, token in added.items() if id not in split_ids}
        alternatives = [  # the longest first, so that it wins
            rf"(?<!\w){re.escape(piece)}(?!\w)" if token.single_word else re.escape(piece)
            for piece, token in sorted(self._matched.items(), key=lambda item: -len(item[0]))
        ]
        self._added_token_pattern = re.compile(f"({'|'.join(alternatives) or '(?!)'})")

        # Llama's class starts a text with BOS unless told not to. ERNIE's never does.
        is_ernie = "Ernie" in config.get("tokenizer_class", str, "")
        bos = self._ids.get(config.named_tokens().get("bos_token", "<s>"))
        default_prefix = [] if is_ernie or bos is None else [bos]
        self._prefix_ids = config.edge_ids("bos", default_prefix, self.piece_to_id)
        self._suffix_ids = config.edge_ids("eos", [], self.piece_to_id)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        parts = self._added_token_pattern.split(text)  # with an added token at each odd index
        for index in range(1, len(parts), 2):
            if self._matched[parts[index]].lstrip:
                parts[index - 1] = parts[index - 1].rstrip()
            if self._matched[parts[index]].rstrip:
                parts[index + 1] = parts[index + 1].lstrip()
        tokens: list[int] = self._first_processor.encode(parts[0])
        for added_piece, following in zip(parts[1::2], parts[2::2], strict=True):
            tokens += [self._ids[added_piece], *self._later_processor.encode(following)]
        return self._prefix_ids + tokens + self._suffix_ids if add_special_tokens else tokens

    def id_to_piece(self, token: int) -> str:
        return str(self._pieces.get(token, ""))

    def piece_to_id(self, piece: str) -> int | None:
        return self._ids.get(piece)
