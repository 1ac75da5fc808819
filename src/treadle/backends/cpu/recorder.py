"""Turns a model's calls into a program that C++ replays."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial, reduce
from itertools import accumulate

import numpy as np

from treadle.backends.base import Floats
from treadle.backends.cpu import _kernels
from treadle.backends.cpu.store import WeightStore
from treadle.backends.ops import Rope, Routing
from treadle.backends.weights import Matrix, Vector

Gather = Callable[[Floats], list[Floats]]  # from every rank, in order


@dataclass(eq=False)
class Value:
    """A model's handle on a tensor. When the last one goes, the tensor's buffer is reused."""

    tensor: _kernels.Tensor
    width: int
    base: "Value | None" = None  # keeps a view's buffer taken


class Recorder:
    """Implements Ops[Value]."""

    def __init__(
        self,
        device: _kernels.Device,
        weights: WeightStore,
        timed: bool,
        team: _kernels.Team | Gather | None,
    ) -> None:
        self._team = team
        self.program = _kernels.Program(device, timed)
        self.labels: list[str] = []  # of the program's calls
        self.given_states: Value | None = None  # to be written before each run
        self._weights = weights
        self._spare: list[_kernels.Buffer] = []

    def new_value(self, width: int) -> Value:
        buffer = self._spare.pop() if self._spare else _kernels.Buffer()
        value = Value(_kernels.Tensor(width, buffer), width)
        weakref.finalize(value, self._spare.append, buffer)
        return value

    def _record(self, kernel: str, width: int, *arguments: object) -> Value:
        out = self.new_value(width)
        getattr(self.program, kernel)(*map(self._resolve, (out, *arguments)))
        self.labels.append(kernel)
        return out

    def _resolve(self, argument: object) -> object:
        if isinstance(argument, Value):
            return argument.tensor
        if isinstance(argument, Matrix | Vector):
            return self._weights[argument]
        return argument

    def embed(self, table: Matrix) -> Value:
        return self._record("embed", table.inputs, table)

    def hidden_states(self, width: int) -> Value:
        self.given_states = Value(_kernels.Tensor(width, _kernels.Buffer()), width)
        return self.given_states

    def linear(self, x: Value, matrix: Matrix, bias: Vector | None = None) -> Value:
        out = self._record("linear", matrix.outputs, x, matrix, bias or [])
        self.labels[-1] += f" {matrix.inputs} to {matrix.outputs}" + matrix.gated * ", gated"
        return out

    def linear_per_head(self, x: Value, matrix: Matrix) -> Value:
        return self._record("linear_per_head", len(matrix.experts) * matrix.outputs, x, matrix)

    def gelu(self, x: Value) -> Value:
        return self._record("gelu", x.width, x)

    def rms_norm(self, x: Value, weight: Vector, epsilon: float) -> Value:
        return self._record("norm", x.width, x, weight, epsilon)

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        spans = zip(accumulate(widths, initial=0), widths, strict=False)
        return [Value(x.tensor.columns(first, width), width, x) for first, width in spans]

    def concat(self, left: Value, right: Value, heads: int = 1) -> Value:
        return self._record("concat", left.width + right.width, left, right, heads)

    def merge_rows(self, x: Value, count: int) -> Value:
        return self._record("join_rows", count * x.width, x)

    def rope_cos_sin(self, rope: Rope) -> Value:
        half = len(rope.frequencies)
        axes = rope.axes or [0] * half
        return self._record("rotation", 2 * half, rope.frequencies, axes, rope.scale)

    def rope(self, x: Value, cos_sin: Value, adjacent: bool = False) -> Value:
        return self._record("rope", x.width, x, cos_sin, adjacent)

    def attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        layer: int,
        scale: float,
        window: int | None,
    ) -> Value:
        return self._record(
            "attention", queries.width, queries, keys, values, layer, scale, window or 0
        )

    def latent_attention(
        self, queries: Value, latents: Value, layer: int, scale: float, rank: int
    ) -> Value:
        width = queries.width // latents.width * rank
        return self._record("latent_attention", width, queries, latents, layer, scale)

    def patch_attention(
        self, queries: Value, keys: Value, values: Value, heads: int, scale: float, windowed: bool
    ) -> Value:
        arguments = queries, keys, values, heads, scale, windowed
        return self._record("patch_attention", queries.width, *arguments)

    def route(self, logits: Value, routing: Routing, bias: Vector | None = None) -> Value:
        top_k, *rule = astuple(routing)
        return self._record("route", 2 * top_k, logits, bias or [], _kernels.Routing(*rule))

    def experts(self, x: Value, routes: Value, gate_up: Matrix, down: Matrix) -> Value:
        return self._record("experts", down.outputs, x, routes, gate_up, down)

    def all_reduce(self, x: Value) -> Value:
        if callable(self._team):
            return self._call_back(x, x.width, x.width, partial(reduce, np.add))
        return self._record("sum_ranks", x.width, x, self._team)

    def all_gather(self, x: Value, widths: Sequence[int]) -> Value:
        def side_by_side(parts: list[Floats]) -> Floats:
            return np.hstack([own[:, :width] for own, width in zip(parts, widths, strict=True)])

        if callable(self._team):
            return self._call_back(x, max(widths), sum(widths), side_by_side)
        return self._record("gather_ranks", sum(widths), x, widths, self._team)

    def _call_back(
        self, x: Value, widest: int, width: int, combine: Callable[[list[Floats]], Floats]
    ) -> Value:
        """Between machines, the program pauses while Python exchanges the rows."""
        out = self.new_value(width)
        gather, given, result, padding = self._team, x.tensor, out.tensor, (0, widest - x.width)
        assert callable(gather)
        self.program.call_back(
            lambda: result.write(combine(gather(np.pad(given.view(), [(0, 0), padding]))))
        )
        self.labels.append("exchange between machines")
        return out

    def select_rows(self, x: Value) -> Value:
        return self._record("select", x.width, x)

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self._record("scale", x.width, x, factor)

    def add(self, x: Value, update: Value, factor: float = 1.0) -> Value:
        return self._record("add", x.width, x, update, factor)
