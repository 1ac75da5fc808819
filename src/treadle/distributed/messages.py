"""Defines the messages between the driver (rank 0) and its workers (the other ranks)."""

from treadle.backends.base import Batch, KVBlocks, ProcessGroupInfo, Snapshot
from treadle.engine.options import EngineOptions
from treadle.engine.resources import WorkerResources
from treadle.ipc.messages import Message


class RegisterWorker(Message):
    """Tells the driver which rank has just connected from a Ray task, and proves it by a secret."""

    secret: bytes
    rank: int


class InitWorker(Message):
    """Tells a new worker which model to load, and with what part of its machine."""

    model: str
    options: EngineOptions
    vocab_size: int
    group_info: ProcessGroupInfo
    node_resources: WorkerResources | None  # shared by its machine's ranks; None stands for all
    local_rank: int  # its index among those ranks
    local_world_size: int  # their number
    sees_one_device: bool  # only the accelerator that is reserved for it is visible


class WorkerLog(Message):
    """Carries an error record from a worker that does not share the driver's stderr."""

    text: str  # with any traceback


class AllReduceMin(Message):
    """Carries a worker's number to the driver, or the minimum of all ranks' numbers back."""

    value: int


class ExecuteModel(Message):
    """Tells a worker to run its shard of the model on a batch."""

    batch: Batch


class ReadBlocks(Message):
    """Asks a worker for its heads of these KV blocks. It answers with BlockData."""

    blocks: list[int]


class BlockData(Message):
    """Carries a worker's heads of these KV blocks to the driver, or to the worker to store."""

    blocks: list[int]
    data: KVBlocks


class ReadSnapshot(Message):
    """Asks a worker for its part of a snapshot. It answers with SnapshotData."""

    snapshot: Snapshot


class SnapshotData(Message):
    """Carries a worker's part of a snapshot to the driver, or to the worker to store."""

    snapshot: Snapshot
    data: KVBlocks
