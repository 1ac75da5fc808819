"""Defines the messages between a server's replica pool and its replica processes."""

from treadle.engine.messages import EngineOutput, EngineStats, Request
from treadle.engine.options import EngineOptions
from treadle.engine.resources import WorkerResources
from treadle.ipc.messages import Message
from treadle.kv_transfer.options import KVTransferOptions


class InitReplica(Message):
    """Tells a new replica which model to load, and with what part of the machine."""

    model: str
    options: EngineOptions
    chat_template: str | None
    kv_options: KVTransferOptions
    index: int
    resources: WorkerResources


class ReplicaReady(Message):
    """Tells the pool that a replica has loaded its model."""

    max_model_len: int
    stats: EngineStats


class AddChoices(Message):
    """Tells a replica to start a request for each choice of one prompt, which is sent only once."""

    request: Request  # the first choice's, without its grammar matcher
    choices: list[tuple[int, int]]  # each one's request id and choice index
    grammar: tuple[str, bool] | None  # its source and whether it is JSON, to compile it again


class AbortChoices(Message):
    """Tells a replica to drop these requests."""

    request_ids: list[int]


class StopReplica(Message):
    """Tells a replica to exit, after at most this long for saving its prompts to disk."""

    seconds: float


class ReplicaOutputs(Message):
    """Carries a replica's new outputs, if it has any, and its latest stats to the pool."""

    outputs: list[EngineOutput]
    stats: EngineStats
