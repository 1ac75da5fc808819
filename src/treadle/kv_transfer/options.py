"""How a server spreads its work over replicas, instances and its disk."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class KVTransferOptions:
    kv_role: str | None = None  # "prefill", "decode" or "both"
    kv_host: str | None = None
    kv_port: int = 0
    kv_peers: list[str] = field(default_factory=list)
    kv_lease: float = 60
    kv_timeout: float = 3
    rank_table: str | None = None
    prompt_cache_dir: str | None = None
    prompt_cache_size: float = 10  # GiB
