"""Qwen2.5-VL's vision tower: patches attend within windows, and squares of them become tokens."""

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Patches
from treadle.backends.ops import Ops, Rope, T
from treadle.backends.weights import Matrix, Precision, Split, TensorSlice
from treadle.checkpoint.config import Config
from treadle.layers.linear import Linear
from treadle.layers.mlp import GatedMLP
from treadle.layers.norm import RMSNorm
from treadle.layers.scope import Scope

MAX_DEPTH = 1024


class VisionBlock:
    def __init__(self, config: Config, scope: Scope, windowed: bool) -> None:
        self.hidden = hidden = config.size("hidden_size")
        self.heads, self.windowed = config.size("num_heads"), windowed
        self.norms = [RMSNorm(config, scope, name, hidden) for name in ("norm1", "norm2")]
        self.qkv = _linear(scope, "attn.qkv", 3 * hidden, hidden)
        self.output = _linear(scope, "attn.proj", hidden, hidden)
        self.mlp = GatedMLP(config, scope / "mlp", bias=True)

    def __call__(self, ops: Ops[T], x: T, cos_sin: T) -> T:
        queries, keys, values = ops.split(self.qkv(ops, self.norms[0](ops, x)), [self.hidden] * 3)
        queries, keys = ops.rope(queries, cos_sin), ops.rope(keys, cos_sin)
        scale = (self.hidden / self.heads) ** -0.5
        attended = ops.patch_attention(queries, keys, values, self.heads, scale, self.windowed)
        x = ops.add(x, self.output(ops, attended))
        return ops.add(x, self.mlp(ops, self.norms[1](ops, x)))


class VisionTower:
    def __init__(self, config: Config, scope: Scope, out_size: int, image_token: int) -> None:
        hidden, heads = config.size("hidden_size"), config.size("num_heads")
        if hidden % (4 * heads):
            raise config.error("hidden_size must be a multiple of 4 times num_heads")
        self.image_token = image_token
        self.patch, self.merge = config.size("patch_size", 14), config.size("spatial_merge_size", 2)
        self.token_side = self.patch * self.merge  # in pixels
        self.frames = config.size("temporal_patch_size", 2)
        self.window = max(config.size("window_size", 112) // self.token_side, 1)  # in tokens

        shape = hidden, 3, self.frames, self.patch, self.patch
        rows = TensorSlice(f"{scope.prefix}patch_embed.proj.weight", shape, 0, hidden, axes=4)
        self.embedding = scope.declare(
            Matrix(((rows,),), Split.REPLICATED, precision=Precision.EXACT)
        )
        whole = config.get("fullatt_block_indexes", list[int], [7, 15, 23, 31])
        self.blocks = [
            VisionBlock(config, scope / "blocks" / index, index not in whole)
            for index in range(config.size("depth", 32, maximum=MAX_DEPTH))
        ]
        merged = hidden * self.merge**2
        self.norm = RMSNorm(config, scope, "merger.ln_q", hidden)
        self.widen = _linear(scope, "merger.mlp.0", merged, merged)
        self.project = _linear(scope, "merger.mlp.2", out_size, merged)

        count = hidden // heads // 4  # for the row, and as many for the column
        frequencies = config.rope.number("rope_theta", 10_000) ** -(np.arange(count) / count)
        self.rope = Rope(tuple(frequencies.tolist()) * 2, axes=(0,) * count + (1,) * count)

    def __call__(self, ops: Ops[T], pixels: T) -> T:
        x, cos_sin = ops.linear(pixels, self.embedding), ops.rope_cos_sin(self.rope)
        for block in self.blocks:
            x = block(ops, x, cos_sin)
        merged = ops.merge_rows(self.norm(ops, x), self.merge**2)
        return self.project(ops, ops.gelu(self.widen(ops, merged)))

    def patchify(self, image: NDArray[np.float32]) -> tuple[Patches, list[int]]:
        """Cuts up [height, width, 3] pixels. Also returns each token's row of the output."""
        rows, columns = (size // self.token_side for size in image.shape[:2])
        row, column = np.divmod(np.arange(rows * columns), columns)
        windows = row // self.window * columns + column // self.window
        order = np.argsort(windows, kind="stable")

        def by_patch(values: NDArray[np.generic], side: int) -> NDArray[np.generic]:
            """[patch, channel, y, x], with a token's patches together and the tokens in order."""
            split = values.reshape(rows, self.merge, side, columns, self.merge, side, -1)
            tokens = split.transpose(0, 3, 1, 4, 6, 2, 5)[row[order], column[order]]
            return tokens.reshape(-1, values.shape[-1], side, side)

        frames = by_patch(image, self.patch)[:, :, None].repeat(self.frames, 2)  # a still image
        grid = np.moveaxis(np.indices((rows * self.merge, columns * self.merge)), 0, -1)
        sizes = np.unique_counts(windows).counts * self.merge**2
        pixels = frames.reshape(len(frames), -1).astype(np.float32, copy=False)
        patches = Patches(pixels, by_patch(grid, 1).ravel().tolist(), sizes.tolist())
        return patches, np.argsort(order).tolist()


def _linear(scope: Scope, name: str, outputs: int, inputs: int) -> Linear:
    return Linear(
        scope, {name: outputs}, inputs, Split.REPLICATED, bias=True, precision=Precision.HIGH
    )
