"""Gives scripts the model's tokenizer, with the methods of transformers that they call."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from treadle.errors import RequestError
from treadle.llm.inputs import list_conversations
from treadle.sampling_params import check_token_ids
from treadle.text.chat_template import ChatTemplate
from treadle.text.messages import normalize_messages
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizer_config import STANDARD_TOKENS

TENSOR_OPTIONS = "return_tensors", "padding", "truncation", "return_assistant_tokens_mask"


class Encoding(dict[str, Any]):
    """Holds `input_ids` and `attention_mask`, as keys and as attributes."""

    def __init__(self, rows: list[list[int]], is_batch: bool) -> None:
        masks = [[1] * len(row) for row in rows]
        self.input_ids = rows if is_batch else rows[0]
        self.attention_mask = masks if is_batch else masks[0]
        super().__init__(vars(self))


class ScriptTokenizer:
    """A model's tokenizer and chat template. Its results are lists, and never tensors.

    It has `eos_token`, `eos_token_id` and the like, which are None where the model has no such one.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = tokenizer.vocabulary
        self.chat_template = template
        self.vocab_size = tokenizer.vocab_size
        self.all_special_ids = sorted(tokenizer.special_ids)
        self.all_special_tokens = self.convert_ids_to_tokens(self.all_special_ids)
        for kind in STANDARD_TOKENS:
            piece = tokenizer.named_tokens.get(f"{kind}_token")
            setattr(self, f"{kind}_token", piece)
            setattr(self, f"{kind}_token_id", self._vocabulary.piece_to_id(piece or ""))
        first_bytes = map(tokenizer.token_bytes, self.encode("a", add_special_tokens=False))
        self._added_prefix = " " if b"".join(first_bytes) == b" a" else ""  # as SentencePiece's

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(self, text: str | Iterable[str], add_special_tokens: bool = True) -> Encoding:
        """Encode a text, or each of several."""
        texts = [text] if isinstance(text, str) else text
        rows = [self.encode(item, add_special_tokens) for item in texts]
        return Encoding(rows, not isinstance(text, str))

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        *,
        truncation: bool = False,
        max_length: int | None = None,
    ) -> list[int]:
        """Return a text's token ids. With `truncation`, they are only the first `max_length`."""
        if truncation != (max_length is not None):
            raise RequestError("Give truncation=True and max_length together.", "max_length")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)[:max_length]

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        """Return the text of one token id, or of several."""
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = check_token_ids("token_ids", [ids] if isinstance(ids, int) else ids)
        skipped = self._tokenizer.special_ids if skip_special_tokens else ()
        data = b"".join(self._tokenizer.token_bytes(id) for id in ids if id not in skipped)
        return data.decode(errors="replace").removeprefix(self._added_prefix)

    def batch_decode(
        self, sequences: Iterable[Any], skip_special_tokens: bool = False
    ) -> list[str]:
        """Return the text of each sequence of token ids."""
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        """Return a text's tokens, as the vocabulary spells them."""
        return list(map(self._vocabulary.id_to_piece, self.encode(text, add_special_tokens)))

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        """Return the vocabulary's spelling of one token id, or of each of several."""
        if isinstance(ids, Integral):
            return self.convert_ids_to_tokens([ids])[0]
        return list(map(self._vocabulary.id_to_piece, check_token_ids("ids", ids)))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Return the id of one token, or of each of several. An unknown one is `unk_token_id`."""
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        id = self._vocabulary.piece_to_id(tokens)
        return vars(self)["unk_token_id"] if id is None else id

    def get_vocab(self) -> dict[str, int]:
        """Return every token's id, by its spelling."""
        pieces = map(self._vocabulary.id_to_piece, range(self.vocab_size))
        return {piece: id for id, piece in enumerate(pieces) if piece}

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | ChatTemplate | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Render one conversation, or each of several, as token ids or else as text.

        Other keywords, such as `enable_thinking`, are variables of the template.
        """
        for name in filter(variables.get, TENSOR_OPTIONS):
            raise RequestError(f"{name} is not supported: the result is a plain list.", name)
        template = choose_template(self._tokenizer, chat_template or self.chat_template)
        if not template:
            raise RequestError("This model has no chat template. Give one as chat_template.")
        conversations, is_batch = list_conversations(conversation)
        texts = [
            template.render(
                normalize_messages(messages),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=variables | ({"tools": tools} if tools else {}),
            )
            for messages in conversations
        ]
        rendered = texts if is_batch else texts[0]
        if not tokenize:
            return rendered
        encoding = self(rendered, add_special_tokens=False)
        return encoding if return_dict else encoding.input_ids


def choose_template(tokenizer: Tokenizer, given: str | ChatTemplate | None) -> ChatTemplate | None:
    """Return a template that a script gives: as a text, as a path, or as its tokenizer has it."""
    return ChatTemplate.load(None, tokenizer, given) if isinstance(given, str) else given
