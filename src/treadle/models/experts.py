"""Mixtures of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.ops import Ops, Routing, T
from treadle.backends.weights import Matrix, Precision, Split, Vector
from treadle.checkpoint.config import Config
from treadle.models.layers import Layer
from treadle.models.scope import Scope

MAX_EXPERTS = 4095


@dataclass(frozen=True)
class Experts:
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
    gate_up = tuple(own.stack({"gate_proj": width, "up_proj": width}, hidden) for own in scopes)
    down = tuple(own.stack({"down_proj": hidden}, width) for own in scopes)
    declare = scopes[0].declare
    return declare(Matrix(gate_up, Split.EXPERT, gated=True)), declare(Matrix(down, Split.EXPERT))


def declare_experts(config: Config, scope: Scope, count: int) -> tuple[Matrix, Matrix, Matrix]:
    """The first three fields of Experts, under the names that most families use."""
    scopes = [scope / "experts" / expert for expert in range(count)]
    router = declare_router(config, scope, "gate", count)
    return router, *declare_mlps(config, scopes, config.size("moe_intermediate_size"))
