"""Builds a vocabulary from a GGUF file's metadata, with the library that its source used."""

import re
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

from treadle.checkpoint.config import Config
from treadle.text.tokenizer_config import TokenizerConfig
from treadle.text.tokenizer_json import JsonVocabulary
from treadle.text.tokenizer_sentencepiece import SentencePieceVocabulary

PREFIX = "tokenizer.ggml."
TEMPLATE_KEYS = {
    "default": "tokenizer.chat_template",
    "tool_use": "tokenizer.chat_template.tool_use",
}
NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # and GGUF's names
# A file names one end-of-text token, and chat models also stop at these, if they are special.
STOP_PIECES = frozenset(
    {
        "</s>",
        "<|im_end|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<eos>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    }
)
# These are special in Gemma 4's own tokenizer, and the converter makes them ordinary added tokens.
GEMMA4_MARKUP = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_\w+)\|>')
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # its other added tokens absorb later spaces
ADDED_TOKEN_SCORE = -1000  # the converter gives it to tokens that are not SentencePiece's own


class TokenType(IntEnum):
    """The kinds of token, which GGUF and SentencePiece number alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class PreTokenizer(NamedTuple):
    """Says how a byte-level tokenizer splits text. A file gives only a name for this."""

    patterns: tuple[str, ...]  # each splits the pieces that the one before left
    ignore_merges: bool = False  # a piece that is a whole token is not merged up to
    adds_bos: bool = False  # unless the file says otherwise
    normalizes: bool = False  # to NFC


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    _DIGIT,
)


def _gpt4(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (
        rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",
    )


def _cased(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2": PreTokenizer((_GPT2,)),
        "smollm refact starcoder": PreTokenizer((_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3 lfm2": PreTokenizer(_gpt4(_THREE_DIGITS), True, True),
        "dbrx smaug-bpe": PreTokenizer(_gpt4(_THREE_DIGITS)),
        "glm4": PreTokenizer(_gpt4(_THREE_DIGITS), True),
        "qwen2 deepseek-r1-qwen": PreTokenizer(_gpt4(_DIGIT), normalizes=True),
        "qwen35": PreTokenizer(_gpt4(_DIGIT, r"\p{L}\p{M}"), normalizes=True),
        "tekken pixtral": PreTokenizer(_cased(_DIGIT), True, True),
        "gpt-4o llama4": PreTokenizer(_cased(_THREE_DIGITS, f"{_CONTRACTION}?")),
        "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
        "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
        "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    }.items()
    for name in names.split()
}


class GgufTokenizer:
    """Reads a file's tokens, and makes its `vocabulary`, `settings` and `stop_ids` from them.

    Raises LoadError if the tokenizer is damaged, or of a kind that is not supported.
    """

    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        self._architecture = metadata.get("general.architecture", str)
        self._pieces: list[str] = metadata.get(PREFIX + "tokens", list[str])
        self._types = self._per_token("token_type", TokenType, TokenType.NORMAL)
        while self._types and _is_padding(self._pieces[-1], self._types[-1]):
            del self._pieces[-1], self._types[-1]
        if self._architecture == "gemma4":
            for token in self._ids_of(TokenType.USER_DEFINED):
                if GEMMA4_MARKUP.fullmatch(self._pieces[token]):
                    self._types[token] = TokenType.CONTROL
        self.settings: dict[str, Any] = {
            f"{kind}_token": self._pieces[id]
            for kind, key in NAMED_TOKENS.items()
            if (id := self._token_id(key)) is not None
        }
        self.settings["chat_template"] = [
            {"name": name, "template": metadata.get(key, str)}
            for name, key in TEMPLATE_KEYS.items()
            if metadata.has(key)
        ]
        self.stop_ids = self._find_stop_ids()
        builders: dict[str, Callable[[], JsonVocabulary | SentencePieceVocabulary]] = {
            "gpt2": self._build_byte_level,
            "llama": self._build_sentencepiece,
            "gemma4": self._build_gemma4,
        }
        if (model := metadata.get(PREFIX + "model", str)) not in builders:
            raise metadata.error(
                f"the tokenizer {model!r:.100} is not supported. "
                f"Treadle reads {', '.join(builders)}"
            )
        self.vocabulary = builders[model]()

    def _find_stop_ids(self) -> list[int]:
        ids = [id for id in map(self._token_id, ("eos", "eot", "eom")) if id is not None]
        ids += [id for id in self._ids_of(TokenType.CONTROL) if self._pieces[id] in STOP_PIECES]
        if any(self._pieces[id] == "<|return|>" for id in ids):
            # In gpt-oss's format, <|end|> closes one message, and the answer goes on.
            return [id for id in ids if self._pieces[id] != "<|end|>"]
        return ids

    def _build_byte_level(self) -> JsonVocabulary:
        metadata = self._metadata
        name = metadata.get(PREFIX + "pre", str, "default")
        # Granite 3 does not split digits off, which the converter's probe misses.
        if self._architecture.startswith("granite") and name == "refact":
            name = "gpt-2"
        if not (kind := PRE_TOKENIZERS.get(name)):
            raise metadata.error(
                f"the pre-tokenizer {name!r:.100} is not supported. "
                f"Treadle has {', '.join(PRE_TOKENIZERS)}"
            )
        # SmolLM3 has Llama 3's tokenizer, which the probe takes for one that merges every word.
        ignore_merges = kind.ignore_merges or (self._architecture, name) == ("smollm3", "smaug-bpe")
        backend = self._merging_tokenizer(ignore_merges=ignore_merges)
        if kind.normalizes:
            backend.normalizer = tokenizers.normalizers.NFC()
        splits = [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in kind.patterns
        ]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        backend.decoder = tokenizers.decoders.ByteLevel()
        added = self._ids_of(TokenType.CONTROL, TokenType.USER_DEFINED)
        return JsonVocabulary(backend, self._config(added, kind.adds_bos))

    def _build_gemma4(self) -> JsonVocabulary:
        """Build BPE over whole texts, with pieces that are spelt as SentencePiece's are."""
        backend = self._merging_tokenizer(byte_fallback=True)
        backend.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
        backend.decoder = tokenizers.decoders.ByteFallback()
        added = self._ids_of(TokenType.CONTROL, TokenType.USER_DEFINED)
        return JsonVocabulary(backend, self._config(added, adds_bos=True))

    def _merging_tokenizer(self, **options: Any) -> tokenizers.Tokenizer:
        """Return a tokenizer that has only a BPE model, of the file's tokens and merges."""
        metadata = self._metadata
        ids = {piece: id for id, piece in enumerate(self._unique_pieces())}
        merges = []
        for merge in metadata.get(PREFIX + "merges", list[str], []):
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise metadata.error(f"the merge {merge!r:.100} is not of tokens that it has")
            merges.append((left, right))
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))

    def _build_sentencepiece(self) -> SentencePieceVocabulary:
        """Write the tokens as the protobuf of a tokenizer.model, and load that."""
        scores, types = self._per_token("scores", float, 0.0), list(self._types)
        pieces = self._unique_pieces(" ", "\u2581")
        if TokenType.UNKNOWN not in types:  # the converter makes it a control token
            unknown_id = self._token_id("unknown") or 0
            types[unknown_id : unknown_id + 1] = [TokenType.UNKNOWN]
        proto = b"".join(
            _field(1, _field(1, piece.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, kind))
            for piece, score, kind in zip(pieces, scores, types, strict=False)
        )
        # trainer_spec has model_type BPE and byte_fallback. normalizer_spec keeps extra spaces.
        proto += _field(2, b"\x18\x02\x98\x02" + bytes([TokenType.BYTE in types]))
        proto += _field(3, b"\x20\x00")
        added = self._ids_of(TokenType.CONTROL, TokenType.UNKNOWN) + [
            id for id in self._ids_of(TokenType.USER_DEFINED) if scores[id] == ADDED_TOKEN_SCORE
        ]
        self.settings["add_prefix_space"] = self._metadata.get_bool(
            PREFIX + "add_space_prefix", True
        )
        # ERNIE's own tokenizer adds no BOS, and its files do not say so.
        adds_bos = not self._architecture.startswith("ernie")
        return SentencePieceVocabulary(
            proto, self._config(added, adds_bos), f"The tokenizer in {self._metadata.origin}"
        )

    def _config(self, added_ids: list[int], adds_bos: bool) -> TokenizerConfig:
        """Return the settings, with the tokens that are matched whole, as in a checkpoint."""
        is_phi3 = (self._architecture, self._metadata.get(PREFIX + "model", str)) == (
            "phi3",
            "llama",
        )
        added = {
            str(id): {
                "content": self._pieces[id],
                "special": self._types[id] is not TokenType.USER_DEFINED,
                "normalized": False,
                "rstrip": is_phi3 and self._pieces[id] not in PHI3_UNSTRIPPED,
            }
            for id in added_ids
        }
        # A named token that is an ordinary one, as Qwen's padding can be, must stay ordinary.
        special = {token["content"] for token in added.values()}
        settings = {
            key: value
            for key, value in self.settings.items()
            if key in ("bos_token", "eos_token") or not key.endswith("_token") or value in special
        }
        return TokenizerConfig(
            settings
            | {
                "added_tokens_decoder": added,
                "add_bos_token": self._metadata.get_bool(PREFIX + "add_bos_token", adds_bos),
                "add_eos_token": self._metadata.get_bool(PREFIX + "add_eos_token"),
            }
        )

    def _unique_pieces(self, old: str = "", new: str = "") -> list[str]:
        """Return the pieces with `old` replaced, and with a new name for any that is a repeat."""
        unique: dict[str, None] = {}
        for id, piece in enumerate(self._pieces):
            piece = piece.replace(old, new)
            while not piece or piece in unique:
                piece += f"[PAD{id}]"
            unique[piece] = None
        return list(unique)

    def _per_token(self, key: str, item_type: Any, default: object) -> list[Any]:
        """Return an array that has an item for each token."""
        values = self._metadata.get(PREFIX + key, list[item_type], [default] * len(self._pieces))
        if len(values) < len(self._pieces):
            raise self._metadata.error(f"{PREFIX}{key} has fewer items than there are tokens")
        return list(values[: len(self._pieces)])

    def _ids_of(self, *types: TokenType) -> list[int]:
        return [id for id, kind in enumerate(self._types) if kind in types]

    def _token_id(self, name: str) -> int | None:
        """Return the id of a named token, or None if the file has no such token."""
        id = int(self._metadata.get(f"{PREFIX}{name}_token_id", int, -1))
        return id if 0 <= id < len(self._pieces) else None


def _is_padding(piece: str, kind: TokenType) -> bool:
    """Return whether a token only fills out the embedding. Older Phi-3 files call those unknown."""
    return kind is TokenType.UNUSED or (kind is TokenType.UNKNOWN and piece.startswith("[PAD"))


def _field(number: int, payload: bytes) -> bytes:
    """Return a length-delimited field of a protobuf."""
    size, head = len(payload), [number << 3 | 2]
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + payload
