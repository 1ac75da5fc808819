"""Turns texts, and pairs of them, into an encoder's checked inputs."""

import threading
from collections.abc import Iterable
from typing import Literal

from tokenizers import normalizers

from treadle.engine.loading.encoder import EncoderCheckpoint
from treadle.engine.pooling import EncoderInput
from treadle.errors import ContextLengthError, RequestError
from treadle.sampling_params import check_integer, check_token_ids
from treadle.text.jinja import check_prompt_length
from treadle.text.tokenizer_config import TokenizerConfig
from treadle.text.tokenizer_json import load_backend


class EncoderTokenizer:
    """Tokenizes as sentence-transformers does, but truncates only when it is asked to."""

    def __init__(self, checkpoint: EncoderCheckpoint) -> None:
        folder, settings = checkpoint.repository.folder, checkpoint.settings
        self._max_length, self._vocab_size = checkpoint.max_length, checkpoint.model.vocab_size
        config = TokenizerConfig.load(folder)
        has_table = checkpoint.config.get_non_negative_int("type_vocab_size", 2) > 1
        input_names = config.get("model_input_names", list[str], ["token_type_ids"])
        self._has_types = has_table and "token_type_ids" in input_names
        self._truncation_side = config.get("truncation_side", Literal["left", "right"], "right")
        prompts = settings.get("prompts", dict[str, str | None], {})
        self._prompts: dict[str, str] = {name: text or "" for name, text in prompts.items()}
        self._default_prompt_name: str = settings.get("default_prompt_name", str, "")
        if self._default_prompt_name and self._default_prompt_name not in self._prompts:
            raise settings.error("default_prompt_name is not among its prompts")
        self._backend = backend = load_backend(folder / "tokenizer.json", TokenizerConfig({}))
        backend.no_padding()
        if isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer):
            normalizer.lowercase = config.get_bool("do_lower_case", normalizer.lowercase)
        if settings.get_bool("do_lower_case"):
            steps = filter(None, [normalizers.Lowercase(), backend.normalizer])
            backend.normalizer = normalizers.Sequence(list(steps))
        self._lock = threading.Lock()  # truncation is a setting of the library's object

    def prefix(self, prompt_name: str | None) -> str:
        """Return the text that the model puts before its inputs under this name, or by default."""
        if prompt_name is not None and prompt_name not in list(self._prompts):
            problem = f"This model's prompts are {list(self._prompts)}, not {prompt_name!r:.100}."
            raise RequestError(problem, "prompt_name")
        return self._prompts.get(prompt_name or self._default_prompt_name, "")

    def truncation_length(self, truncate_prompt_tokens: int | None) -> int | None:
        """Return how many tokens to keep. The field's -1 stands for as many as the model takes."""
        if truncate_prompt_tokens in (None, -1):
            return truncate_prompt_tokens and self._max_length
        least = self._backend.num_special_tokens_to_add(is_pair=True) + 2
        return check_integer(
            "truncate_prompt_tokens", truncate_prompt_tokens, least, self._max_length
        )

    def encode(self, text: str, second: str | None, max_length: int | None) -> EncoderInput:
        """Tokenize a text or a pair. Beyond `max_length`, the longer one loses its end."""
        texts = text + (second or "")
        check_prompt_length(len(texts), "input")
        try:
            texts.encode()
        except UnicodeError:
            raise RequestError("input holds half of a surrogate pair.", "input") from None
        with self._lock:
            if max_length:
                self._backend.enable_truncation(max_length, direction=self._truncation_side)
            else:
                self._backend.no_truncation()
            [encoding] = self._backend.encode_batch_fast(
                [text if second is None else (text, second)]
            )
        checked = self.check_tokens(encoding.ids, None)
        return checked._replace(token_types=encoding.type_ids) if self._has_types else checked

    def check_tokens(self, tokens: Iterable[int], max_length: int | None) -> EncoderInput:
        """Return the input for token ids, which must hold any special tokens already."""
        ids = check_token_ids("input", tokens, self._vocab_size)[:max_length]
        if not ids:
            raise RequestError("input has no tokens.", "input")
        if len(ids) > self._max_length:
            problem = f"This model takes {self._max_length} tokens, and input has {len(ids)}."
            raise ContextLengthError(f"{problem} truncate_prompt_tokens=-1 would cut it.", "input")
        return EncoderInput(ids, [0] * len(ids))
