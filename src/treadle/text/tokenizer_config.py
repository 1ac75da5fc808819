"""Reads what a checkpoint's other tokenizer files add to tokenizer.json or tokenizer.model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from treadle.checkpoint.config import Config
from treadle.checkpoint.files import read_json

# transformers gives ids to new special tokens in this order.
STANDARD_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")  # in transformers 4, and in 5


class AddedToken(msgspec.Struct, frozen=True):
    """Describes a token that is matched whole in a text, before the rest is tokenized."""

    content: str
    special: bool = False
    lstrip: bool = False  # it absorbs the whitespace before it
    rstrip: bool = False
    single_word: bool = False  # it does not match inside a word
    normalized: bool | None = None  # it matches in normalized text. By default, unless special


class TokenizerConfig(Config):
    """Holds tokenizer_config.json, with special_tokens_map.json and added_tokens.json."""

    def __init__(self, settings: dict[str, Any], added_ids: dict[str, Any] | None = None) -> None:
        super().__init__(settings, "tokenizer_config.json")
        self.settings = settings
        self._added_ids = Config(added_ids or {}, "added_tokens.json")

    @classmethod
    def load(cls, folder: Path) -> "TokenizerConfig":
        """Read and merge whichever of the three files a checkpoint has."""
        settings = read_json(folder / "tokenizer_config.json", optional=True)
        tokens_map = read_json(folder / "special_tokens_map.json", optional=True)
        if "added_tokens_decoder" in settings:  # which replaces the two older files
            merged = tokens_map | settings
        else:
            merged = settings | tokens_map
            for key in TOKEN_LISTS:
                if isinstance(settings.get(key), list) and isinstance(tokens_map.get(key), list):
                    merged[key] = settings[key] + tokens_map[key]
        return cls(merged, read_json(folder / "added_tokens.json", optional=True))

    def named_tokens(self) -> dict[str, str]:
        """Return the text of `bos_token`, `eos_token` and the like, by the name of the setting."""
        contents = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self.settings.items()
            if name.endswith("_token")
        }
        return {name: token for name, token in contents.items() if isinstance(token, str)}

    def special_tokens(self) -> list[AddedToken]:
        """Return the tokens that are named or listed as special. The files give them no ids."""
        named = self.named_tokens()
        names = dict.fromkeys([*(f"{kind}_token" for kind in STANDARD_TOKENS), *named])
        entries = [self.get(name, str | AddedToken) for name in names if name in named]
        for key in TOKEN_LISTS:
            listed = self.get(key, list[str | AddedToken] | dict[str, str | AddedToken], [])
            entries += listed.values() if isinstance(listed, dict) else listed
        tokens = (AddedToken(entry) if isinstance(entry, str) else entry for entry in entries)
        return [msgspec.structs.replace(token, special=True) for token in tokens if token.content]

    def added_tokens(self, is_known: Callable[[str], bool]) -> dict[int, AddedToken]:
        """Return the tokens that the files give ids to, in order of id.

        added_tokens.json has no flags, so it adds only those that are not `is_known` already.
        """
        special = {token.content: token for token in self.special_tokens()}
        tokens = {
            self._added_ids.get_non_negative_int(piece): special.get(piece, AddedToken(piece))
            for piece in self._added_ids.keys
            if not is_known(piece)
        }
        decoder = self.section("added_tokens_decoder")
        tokens |= {int(id): decoder.get(id, AddedToken) for id in decoder.keys if id.isdecimal()}
        return {id: token for id, token in sorted(tokens.items()) if token.content}

    def edge_ids(
        self, kind: str, default_ids: list[int], piece_to_id: Callable[[str], int | None]
    ) -> list[int]:
        """Return the ids that go before a text, if `kind` is "bos", or after it, if it is "eos".

        `add_bos_token` or `add_eos_token` puts that token among `default_ids`, or takes it out.
        """
        default_piece = {"bos": "<s>", "eos": "</s>"}[kind]
        token = piece_to_id(self.named_tokens().get(f"{kind}_token", default_piece))
        if token is None or not self.has(f"add_{kind}_token"):
            return default_ids
        if not self.get_bool(f"add_{kind}_token"):
            return [id for id in default_ids if id != token]
        if token in default_ids:
            return default_ids
        return [token, *default_ids] if kind == "bos" else [*default_ids, token]
