"""A rank other than the first: it loads its part of the model, and does as it is told."""

from contextlib import suppress

import numpy as np

from treadle.backends.base import Backend, Batch, Blocks, Team
from treadle.cluster.link import Link, Message
from treadle.engine.checkpoint import Checkpoint
from treadle.engine.loader import load_engine
from treadle.engine.options import EngineOptions
from treadle.engine.ranks import Ranks
from treadle.engine.seat import Seat


class Join(Message):
    model: str
    options: EngineOptions
    vocab_size: int
    team: Team
    within: Seat | None  # or else the whole of its machine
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
    contents: Blocks


class Follower(Ranks):
    def __init__(self, link: Link, team: Team, seat: Seat) -> None:
        super().__init__(seat)
        self.rank, self._link, self._team = team.rank, link, team

    def least(self, number: int) -> int:
        self._link.send(Number(number))
        return int(self._link.receive(Number).value)

    def join(self, backend: Backend) -> None:
        backend.join(self._team)


def follow(link: Link) -> None:
    join: Join = link.receive(Join)
    seat = (join.within or Seat.whole()).part(*join.place, cards=0 if join.own_card else 1)
    seat.take()
    checkpoint = Checkpoint.read(join.model, join.options)
    ranks = Follower(link, join.team, seat)
    engine, _ = load_engine(checkpoint, join.options, join.vocab_size, ranks)
    runner, drafter = engine.runner, engine.speculator and engine.speculator.drafter
    with suppress(ConnectionError):
        while True:
            match link.receive(Step | Read | Contents):
                case Step(batch):
                    if batch.replaced:  # the first rank adds the image
                        shape = len(batch.replaced), checkpoint.model.hidden_size
                        batch.embeddings.append(np.zeros(shape, np.float32))
                    for _ in (drafter.forward if drafter and batch.states else runner).logits(
                        batch
                    ):
                        pass
                case Read(blocks):
                    link.send(Contents(blocks, runner.read_blocks(blocks)))
                case Contents(blocks, contents):
                    runner.write_blocks(blocks, contents)
