"""How to serve a model, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    max_num_queued_reqs: int = 4096
    max_num_queued_tokens: int = 1 << 24
    step_timeout: float = 300
