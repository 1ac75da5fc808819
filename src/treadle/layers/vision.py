"""Defines Qwen2.5-VL's vision tower, which turns an image into embeddings for its tokens."""

from functools import reduce
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Patches
from treadle.backends.ops import Ops, Rope, T
from treadle.backends.weights import Activation, Matrix, Precision, Split, TensorSlice
from treadle.checkpoint.config import Config
from treadle.layers.linear import Linear
from treadle.layers.mlp import GatedMLP
from treadle.layers.norm import RMSNorm
from treadle.layers.scope import Scope

MAX_DEPTH = 1024


class VisionBlock:
    """One transformer layer over patches, which attend within their window if it is `windowed`."""

    def __init__(self, config: Config, scope: Scope, windowed: bool) -> None:
        self.hidden_size = hidden_size = config.get_positive_int("hidden_size")
        self.num_heads = config.get_positive_int("num_heads")
        self.windowed = windowed
        self.attention_norm = RMSNorm(config, scope, "norm1", hidden_size)
        self.mlp_norm = RMSNorm(config, scope, "norm2", hidden_size)
        self.qkv_proj = _biased_linear(scope, "attn.qkv", 3 * hidden_size, hidden_size)
        self.o_proj = _biased_linear(scope, "attn.proj", hidden_size, hidden_size)
        self.mlp = GatedMLP(config, scope / "mlp", bias=True)

    def __call__(self, ops: Ops[T], x: T, cos_sin: T) -> T:
        """Run attention and the MLP on the patches' hidden states, and return the new ones."""
        scale = (self.hidden_size / self.num_heads) ** -0.5
        queries, keys, values = self.project(ops, x, cos_sin)
        attended = ops.patch_attention(queries, keys, values, self.num_heads, scale, self.windowed)
        return self.finish(ops, x, attended)

    def project(self, ops: Ops[T], x: T, cos_sin: T) -> tuple[T, T, T]:
        """Return the queries, keys and values."""
        qkv = self.qkv_proj(ops, self.attention_norm(ops, x))
        queries, keys, values = ops.split(qkv, [self.hidden_size] * 3)
        return ops.rope(queries, cos_sin), ops.rope(keys, cos_sin), values

    def finish(self, ops: Ops[T], x: T, attended: T) -> T:
        """Add attention's result to the hidden states, and run the MLP on them."""
        x = ops.add(x, self.o_proj(ops, attended))
        return ops.add(x, self.mlp(ops, self.mlp_norm(ops, x)))


class VisionStage:
    """The part of a tower between two full attentions, which any windows may go through alone.

    It takes the hidden states beside the attention of block `after`, and returns them beside the
    queries, keys and values of block `until`. Without the one it takes pixels, and without the
    other it returns embeddings.
    """

    def __init__(self, tower: "VisionTower", after: int | None, until: int | None) -> None:
        self._tower, self._after, self._until = tower, after, until
        self._windowed_blocks = tower.blocks[0 if after is None else after + 1 : until]
        self.num_blocks = len(self._windowed_blocks) + 1
        self.input_size = tower.patch_embed.in_features if after is None else 2 * tower.hidden_size

    def __call__(self, ops: Ops[T], inputs: T) -> T:
        tower = self._tower
        if self._after is None:
            x = ops.linear(inputs, tower.patch_embed)
        else:
            x = tower.blocks[self._after].finish(ops, *ops.split(inputs, [tower.hidden_size] * 2))
        cos_sin = ops.rope_cos_sin(tower.rope)
        for block in self._windowed_blocks:
            x = block(ops, x, cos_sin)
        if self._until is None:
            return tower.merge(ops, x)
        return reduce(ops.concat, tower.blocks[self._until].project(ops, x, cos_sin), x)


class VisionTower:
    """A vision transformer that encodes one image for the language model.

    It embeds square patches, runs its blocks on them, and then merges each square of patches,
    `spatial_merge_size` on a side, into one token.
    """

    def __init__(
        self, config: Config, scope: Scope, out_hidden_size: int, image_token_id: int
    ) -> None:
        hidden_size = config.get_positive_int("hidden_size")
        num_heads = config.get_positive_int("num_heads")
        if hidden_size % (4 * num_heads):
            raise config.error("hidden_size must be a multiple of 4 times num_heads")
        self.hidden_size, self.head_dim = hidden_size, hidden_size // num_heads
        self.image_token_id = image_token_id
        self.patch_size = config.get_positive_int("patch_size", 14)
        self.spatial_merge_size = config.get_positive_int("spatial_merge_size", 2)
        self.token_side = self.patch_size * self.spatial_merge_size  # in pixels
        self.temporal_patch_size = config.get_positive_int("temporal_patch_size", 2)
        window_pixels = config.get_positive_int("window_size", 112)
        self.window_side = max(window_pixels // self.token_side, 1)  # in tokens

        # The patch embedding is a 3-D convolution whose stride is its size: a matrix product.
        shape = hidden_size, 3, self.temporal_patch_size, self.patch_size, self.patch_size
        rows = TensorSlice(
            f"{scope.prefix}patch_embed.proj.weight", shape, 0, hidden_size, num_column_axes=4
        )
        self.patch_embed = scope.declare(
            Matrix(((rows,),), Split.REPLICATED, precision=Precision.EXACT)
        )
        full_attention = config.get("fullatt_block_indexes", list[int], [7, 15, 23, 31])
        self.blocks = [
            VisionBlock(config, scope / "blocks" / index, windowed=index not in full_attention)
            for index in range(config.get_positive_int("depth", 32, maximum=MAX_DEPTH))
        ]
        merged_size = hidden_size * self.spatial_merge_size**2
        self.merger_norm = RMSNorm(config, scope, "merger.ln_q", hidden_size)
        self.merger_fc1 = _biased_linear(scope, "merger.mlp.0", merged_size, merged_size)
        self.merger_fc2 = _biased_linear(scope, "merger.mlp.2", out_hidden_size, merged_size)

        num_pairs = hidden_size // num_heads // 4  # for the row, and as many for the column
        theta = config.rope.get_positive_float("rope_theta", 10_000)
        frequencies = theta ** -(np.arange(num_pairs) / num_pairs)
        self.rope = Rope(tuple(frequencies.tolist()) * 2, axes=(0,) * num_pairs + (1,) * num_pairs)

        full = [index for index, block in enumerate(self.blocks) if not block.windowed]
        self.stages = [VisionStage(self, *bounds) for bounds in pairwise([None, *full, None])]

    def __call__(self, ops: Ops[T], pixels: T) -> T:
        """Encode the patches from `patchify`, and return an embedding for each token."""
        x = ops.linear(pixels, self.patch_embed)
        cos_sin = ops.rope_cos_sin(self.rope)
        for block in self.blocks:
            x = block(ops, x, cos_sin)
        return self.merge(ops, x)

    def attend_one_head(self, ops: Ops[T], qkv: T) -> T:
        """Run the full attention between two stages, on one head's queries, keys and values."""
        queries, keys, values = ops.split(qkv, [self.head_dim] * 3)
        return ops.patch_attention(queries, keys, values, 1, self.head_dim**-0.5, False)

    def merge(self, ops: Ops[T], x: T) -> T:
        """Turn the last block's hidden states into an embedding for each token."""
        merged = ops.merge_rows(self.merger_norm(ops, x), self.spatial_merge_size**2)
        return self.merger_fc2(ops, ops.activate(self.merger_fc1(ops, merged), Activation.GELU))

    def patchify(self, image: NDArray[np.float32]) -> tuple[Patches, list[int]]:
        """Cut a [height, width, 3] image into patches, ordered by attention window.

        Also return, for each token in reading order, its row in the tower's output.
        """
        num_rows, num_columns = (size // self.token_side for size in image.shape[:2])
        row, column = np.divmod(np.arange(num_rows * num_columns), num_columns)  # of each token
        window_ids = row // self.window_side * num_columns + column // self.window_side
        order = np.argsort(window_ids, kind="stable")
        merge = self.spatial_merge_size

        def cut_patches(values: NDArray[np.generic], side: int) -> NDArray[np.generic]:
            """Cut [height, width, channel] values into [patch, channel, side, side].

            A token's patches stay together, and the tokens are ordered by window.
            """
            split = values.reshape(num_rows, merge, side, num_columns, merge, side, -1)
            tokens = split.transpose(0, 3, 1, 4, 6, 2, 5)[row[order], column[order]]
            return tokens.reshape(-1, values.shape[-1], side, side)

        # A still image is repeated as every frame of a temporal patch.
        frames = cut_patches(image, self.patch_size)[:, :, None].repeat(self.temporal_patch_size, 2)
        pixels = frames.reshape(len(frames), -1).astype(np.float32, copy=False)
        grid = np.moveaxis(np.indices((num_rows * merge, num_columns * merge)), 0, -1)
        positions = cut_patches(grid, 1).ravel().tolist()
        window_sizes = np.unique_counts(window_ids).counts * merge**2
        return Patches(pixels, positions, window_sizes.tolist()), np.argsort(order).tolist()


def _biased_linear(scope: Scope, name: str, output_size: int, input_size: int) -> Linear:
    """Build an unsharded, high-precision linear layer with a bias."""
    return Linear(
        scope,
        {name: output_size},
        input_size,
        Split.REPLICATED,
        bias=True,
        precision=Precision.HIGH,
    )
