"""Defines the mixture-of-experts layer, and the functions that declare its weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.ops import Ops, Routing, T
from treadle.backends.weights import Activation, Matrix, Precision, Split, TensorSlice, Vector
from treadle.checkpoint.config import Config
from treadle.checkpoint.stacked_experts import MAX_EXPERTS as MAX_EXPERTS
from treadle.layers.base import FeedForward
from treadle.layers.scope import Scope

ExpertSlices = Sequence[tuple[TensorSlice, ...]]  # for each expert, the parts of its matrix


@dataclass(frozen=True)
class MixtureOfExperts:
    """Routes each token to a few gated MLPs, and sums their weighted outputs."""

    router: Matrix
    gate_up: Matrix
    down: Matrix
    routing: Routing
    e_score_correction_bias: Vector | None = None  # affects the choice of experts, not the weights
    shared_experts: FeedForward | None = None  # every token goes through this as well
    router_bias: Vector | None = None
    expert_biases: tuple[Vector | None, Vector | None] = (None, None)  # of gate_up and down
    expert_scales: Vector | None = None  # multiply the experts' weights

    def __call__(self, ops: Ops[T], x: T, router_input: T | None = None) -> T:
        logits = ops.linear(
            x if router_input is None else router_input, self.router, self.router_bias
        )
        routes = ops.route(logits, self.routing, self.e_score_correction_bias, self.expert_scales)
        routed = ops.experts(x, routes, self.gate_up, self.down, *self.expert_biases)
        return ops.add(routed, self.shared_experts(ops, x)) if self.shared_experts else routed


def declare_experts(
    config: Config, scope: Scope, num_experts: int
) -> tuple[Matrix, Matrix, Matrix]:
    """Declare and return the router, gate_up and down matrices of a MixtureOfExperts.

    It uses the module names that most families have: `gate` for the router, and `experts.N`.
    """
    expert_scopes = [scope / "experts" / expert for expert in range(num_experts)]
    router = declare_router(config, scope, "gate", num_experts)
    gate_up, down = declare_expert_mlps(
        config, expert_scopes, config.get_positive_int("moe_intermediate_size")
    )
    return router, gate_up, down


def declare_router(config: Config, scope: Scope, name: str, num_experts: int) -> Matrix:
    """Declare the matrix that scores the experts. Every rank holds all of it, unquantised."""
    hidden_size = config.get_positive_int("hidden_size")
    return scope.declare_matrix(
        {name: num_experts}, hidden_size, Split.REPLICATED, precision=Precision.EXACT
    )


def declare_expert_mlps(
    config: Config,
    expert_scopes: Sequence[Scope],
    intermediate_size: int,
    activation: Activation = Activation.SILU,
) -> tuple[Matrix, Matrix]:
    """Declare the gate_up and down matrices of experts that are stored as one module each."""
    hidden_size = config.get_positive_int("hidden_size")
    gate_up_sizes = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
    gate_up = [scope.weight_slices(gate_up_sizes, hidden_size) for scope in expert_scopes]
    down = [
        scope.weight_slices({"down_proj": hidden_size}, intermediate_size)
        for scope in expert_scopes
    ]
    return declare_expert_slices(expert_scopes[0], gate_up, down, activation)


def declare_expert_biases(
    scope: Scope, gate_up: Matrix, down: Matrix
) -> tuple[Vector, Vector | None]:
    """Declare the biases that go with this rank's rows of experts that have one module each.

    Where the ranks' products with `down` are summed, only the first rank adds its bias.
    """

    def declare(matrix: Matrix) -> Vector:
        parts = tuple(
            TensorSlice(part.name.removesuffix("weight") + "bias", part.shape[:1], 0, 1).shard(
                range(part.first_row, part.first_row + part.num_rows), Split.COLUMN
            )
            for part in matrix.parts
        )
        return scope.declare(Vector(parts, Split.EXPERT))

    has_down_bias = down.shard_start is not None or scope.shard.rank == 0
    return declare(gate_up), declare(down) if has_down_bias else None


def declare_expert_slices(
    scope: Scope,
    gate_up: ExpertSlices,
    down: ExpertSlices,
    activation: Activation = Activation.SILU,
) -> tuple[Matrix, Matrix]:
    """Declare this rank's shard of the gate_up and down matrices, from every expert's slices.

    Under expert parallelism a rank holds some of the experts whole. Otherwise, or with fewer
    experts than ranks, it holds a part of each expert's intermediate size.
    """
    shard = scope.shard
    first_expert = None
    if shard.expert_parallel and 1 < shard.world_size <= len(down):
        local_experts = shard.partition(len(down))
        first_expert = local_experts.start
        gate_up = gate_up[local_experts.start : local_experts.stop]
        down = down[local_experts.start : local_experts.stop]
    else:
        local_range = shard.partition_aligned(down[0][0].width)
        gate_up = [
            tuple(part.shard(local_range, Split.COLUMN) for part in parts) for parts in gate_up
        ]
        down = [(part.shard(local_range, Split.ROW),) for [part] in down]
    return (
        scope.declare(
            Matrix(
                tuple(gate_up),
                Split.EXPERT,
                gated=True,
                shard_start=first_expert,
                activation=activation,
            )
        ),
        scope.declare(Matrix(tuple(down), Split.EXPERT, shard_start=first_expert)),
    )
