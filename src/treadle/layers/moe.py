"""Mixtures of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.ops import Ops, Routing, T
from treadle.backends.weights import Matrix, Precision, Split, TensorSlice, Vector
from treadle.checkpoint.config import Config
from treadle.layers.base import Layer
from treadle.layers.scope import Scope

MAX_EXPERTS = 4095

Stacks = Sequence[tuple[TensorSlice, ...]]  # for each expert


@dataclass(frozen=True)
class MixtureOfExperts:
    router: Matrix
    gate_up: Matrix
    down: Matrix
    routing: Routing
    bias: Vector | None = None
    shared: Layer | None = None  # every token goes through this as well

    def __call__(self, ops: Ops[T], x: T) -> T:
        routes = ops.route(ops.linear(x, self.router), self.routing, self.bias)
        routed = ops.experts(x, routes, self.gate_up, self.down)
        return ops.add(routed, self.shared(ops, x)) if self.shared else routed


def declare_router(config: Config, scope: Scope, name: str, count: int) -> Matrix:
    hidden = config.size("hidden_size")
    return scope.matrix({name: count}, hidden, Split.REPLICATED, precision=Precision.EXACT)


def declare_mlps(config: Config, scopes: Sequence[Scope], width: int) -> tuple[Matrix, Matrix]:
    """The fused gate and up, and the down, of experts that are each a module of their own."""
    hidden = config.size("hidden_size")
    gate_up = [own.stack({"gate_proj": width, "up_proj": width}, hidden) for own in scopes]
    return declare_stacks(
        scopes[0], gate_up, [own.stack({"down_proj": hidden}, width) for own in scopes]
    )


def declare_stacks(scope: Scope, gate_up: Stacks, down: Stacks) -> tuple[Matrix, Matrix]:
    """A rank holds some of the experts whole, or a part of the width of each."""
    shard, first = scope.shard, None
    if shard.expert_parallel and 1 < shard.world_size <= len(down):
        own = shard.partition(len(down))
        first, gate_up, down = own.start, gate_up[own.start : own.stop], down[own.start : own.stop]
    else:
        own = shard.width(down[0][0].width)
        gate_up = [tuple(part.shard(own, Split.COLUMN) for part in stack) for stack in gate_up]
        down = [(part.shard(own, Split.ROW),) for [part] in down]
    return (
        scope.declare(Matrix(tuple(gate_up), Split.EXPERT, gated=True, shard_start=first)),
        scope.declare(Matrix(tuple(down), Split.EXPERT, shard_start=first)),
    )


def declare_experts(config: Config, scope: Scope, count: int) -> tuple[Matrix, Matrix, Matrix]:
    """The first three fields of Experts, under the names that most families use."""
    scopes = [scope / "experts" / expert for expert in range(count)]
    router = declare_router(config, scope, "gate", count)
    return router, *declare_mlps(config, scopes, config.size("moe_intermediate_size"))
