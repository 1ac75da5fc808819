"""A rank other than the first: it loads its part of the model, and does as it is told."""

from contextlib import suppress

import numpy as np

from treadle.backends.base import Backend, Batch, KVBlocks, ProcessGroupInfo
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.loading.loader import load_engine
from treadle.engine.options import EngineOptions
from treadle.engine.process_group import ProcessGroup
from treadle.engine.resources import WorkerResources
from treadle.ipc.channel import Channel, Message


class Join(Message):
    model: str
    options: EngineOptions
    vocab_size: int
    team: ProcessGroupInfo
    within: WorkerResources | None  # or else the whole of its machine
    place: tuple[int, int]  # its index among the ranks there, and their count
    own_card: bool  # only that one is visible


class Number(Message):
    value: int


class Step(Message):
    batch: Batch


class Read(Message):
    blocks: list[int]


class Contents(Message):
    blocks: list[int]
    contents: KVBlocks


class Worker(ProcessGroup):
    def __init__(self, link: Channel, team: ProcessGroupInfo, resources: WorkerResources) -> None:
        super().__init__(resources)
        self.rank, self._link, self._team = team.rank, link, team

    def all_reduce_min(self, number: int) -> int:
        self._link.send(Number(number))
        return int(self._link.receive(Number).value)

    def init_backend(self, backend: Backend) -> None:
        backend.init_process_group(self._team)


def follow(link: Channel) -> None:
    join: Join = link.receive(Join)
    resources = (join.within or WorkerResources.of_machine()).partition(
        *join.place, num_devices=0 if join.own_card else 1
    )
    resources.pin_thread()
    checkpoint = Checkpoint.read(join.model, join.options)
    ranks = Worker(link, join.team, resources)
    engine, _ = load_engine(checkpoint, join.options, join.vocab_size, ranks)
    runner, drafter = engine.runner, engine.speculator and engine.speculator.draft_proposer
    with suppress(ConnectionError):
        while True:
            match link.receive(Step | Read | Contents):
                case Step(batch):
                    if batch.embedding_indices:  # the first rank adds the image
                        shape = len(batch.embedding_indices), checkpoint.model.hidden_size
                        batch.embeddings.append(np.zeros(shape, np.float32))
                    for _ in (
                        drafter.model if drafter and batch.hidden_states else runner
                    ).compute_logits(batch):
                        pass
                case Read(blocks):
                    link.send(Contents(blocks, runner.read_blocks(blocks)))
                case Contents(blocks, contents):
                    runner.write_blocks(blocks, contents)
