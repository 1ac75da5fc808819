"""Holds a server's settings for moving KV blocks to other instances and to its disk."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class KVTransferOptions:
    """Holds the flags of `treadle serve` that choose and configure the KV connectors."""

    kv_role: str | None = None  # "prefill", "decode" or "both"
    kv_host: str | None = None  # the address that peers fetch blocks from
    kv_port: int = 0  # the first replica's port for that; 0 takes any
    kv_peers: list[str] = field(default_factory=list)  # addresses or networks to fetch from
    kv_lease: float = 60  # seconds for which blocks are held for a peer
    kv_timeout: float = 3  # seconds to wait for a peer
    rank_table: str | None = None  # its path
    prompt_cache_dir: str | None = None
    prompt_cache_size: float = 10  # GiB
