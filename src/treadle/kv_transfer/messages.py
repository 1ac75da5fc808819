"""Defines the hand-over's messages, with which a decode instance fetches a prompt's KV blocks.

It connects to the prefill instance and sends a Claim, and the answer is Granted or a Failure. The
two may run different releases, so the tags and the order of the fields must stay as they are.
"""

from treadle.ipc.messages import Message

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 4096


class Claim(Message, tag="Claim"):
    """Asks a prefill instance for the KV blocks that it holds under a lease."""

    protocol_version: int
    secret: str
    fingerprint: dict[str, str]
    prompt_hash: bytes  # so that the secret alone gets no blocks
    first_block: int  # the decode instance has those before it already


class Granted(Message, tag="Granted"):
    """Accepts a Claim. This many bytes of KV blocks follow it on the socket."""

    num_bytes: int
