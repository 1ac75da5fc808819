"""Defines the vision tower, which turns an image into embeddings for its tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Patches
from treadle.backends.ops import Ops, Rope, T
from treadle.backends.weights import Matrix, Precision, Split, TensorSlice
from treadle.checkpoint.config import Config
from treadle.layers.scope import Scope
from treadle.layers.vision_parts import (
    BuildNorm,
    PatchMerger,
    PositionEmbedding,
    RowLayer,
    biased_linear,
)

MAX_DEPTH = 1024
TOWER_NAME = "visual"  # of its module in a checkpoint


class ImageDefaults(NamedTuple):
    """Says how to normalise and resize an image, where the preprocessor's config does not."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    min_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class TowerSpec:
    """Says which layers a family's tower has. Their sizes come from the vision config."""

    build_norm: BuildNorm
    build_mlp: Callable[[Config, Scope], RowLayer]
    image_defaults: ImageDefaults
    merger_names: Mapping[str, str] = field(default_factory=dict)  # as for `Scope.renamed`
    has_windows: bool = False  # only the blocks in fullatt_block_indexes see the whole image
    has_patch_bias: bool = False
    has_position_embedding: bool = False  # a learned one, besides rope
    has_deepstack: bool = False  # the blocks in deepstack_visual_indexes feed decoder layers


class VisionBlock:
    """One transformer layer over patches, which attend within their window if it is `windowed`."""

    def __init__(self, config: Config, spec: TowerSpec, scope: Scope, windowed: bool) -> None:
        self.hidden_size = hidden_size = config.get_positive_int("hidden_size")
        self.num_heads = config.get_positive_int("num_heads")
        self.windowed = windowed
        self.attention_norm = spec.build_norm(config, scope, "norm1", hidden_size)
        self.mlp_norm = spec.build_norm(config, scope, "norm2", hidden_size)
        self.qkv_proj = biased_linear(scope, "attn.qkv", 3 * hidden_size, hidden_size)
        self.o_proj = biased_linear(scope, "attn.proj", hidden_size, hidden_size)
        self.mlp = spec.build_mlp(config, scope / "mlp")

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

    It takes the hidden states beside the attention of block `after`, or without one, patches. It
    returns the hidden states, the queries, keys and values of block `until`, and the outputs of its
    deepstack blocks. The last stage also takes all such outputs, and returns embeddings.
    """

    def __init__(self, tower: "VisionTower", after: int | None, until: int | None) -> None:
        self._tower, self._after, self._until = tower, after, until
        self._indices = range(len(tower.blocks))[after:until]  # of the blocks that it finishes
        self.num_blocks = len(self._indices) + (after is None)  # a measure of its cost
        self._num_inputs = 2
        if until is None:
            self.num_blocks += len(tower.deepstack)
            self._num_inputs += sum(index not in self._indices for index in tower.deepstack)
        self.input_size = (
            tower.input_size if after is None else self._num_inputs * tower.hidden_size
        )

    def __call__(self, ops: Ops[T], inputs: T) -> T:
        tower = self._tower
        deepstack_states: list[T] = []
        if self._after is None:
            x = tower.embed(ops, inputs)
        else:
            x, attended, *deepstack_states = ops.split(
                inputs, [tower.hidden_size] * self._num_inputs
            )
        cos_sin = ops.rope_cos_sin(tower.rope)
        for index in self._indices:
            block = tower.blocks[index]
            x = block.finish(ops, x, attended) if index == self._after else block(ops, x, cos_sin)
            if index in tower.deepstack:
                deepstack_states.append(x)
        if self._until is None:
            return tower.merge(ops, x, deepstack_states)
        qkv = tower.blocks[self._until].project(ops, x, cos_sin)
        return reduce(ops.concat, [*qkv, *deepstack_states], x)


class VisionTower:
    """A vision transformer that encodes one image for the language model.

    It embeds square patches, runs its blocks on them, and then merges each square of patches,
    `spatial_merge_size` on a side, into one token. A token's row of the output is its embedding,
    and then the features of each deepstack block, which are as wide.
    """

    def __init__(
        self,
        config: Config,
        spec: TowerSpec,
        scope: Scope,
        out_hidden_size: int,
        image_token_id: int,
    ) -> None:
        hidden_size = config.get_positive_int("hidden_size")
        num_heads = config.get_positive_int("num_heads")
        if hidden_size % (4 * num_heads):
            raise config.error("hidden_size must be a multiple of 4 times num_heads")
        self.hidden_size, self.head_dim = hidden_size, hidden_size // num_heads
        self.image_token_id, self.image_defaults = image_token_id, spec.image_defaults
        self.patch_size = config.get_positive_int("patch_size", 14)
        self.spatial_merge_size = config.get_positive_int("spatial_merge_size", 2)
        self.token_side = self.patch_size * self.spatial_merge_size  # in pixels
        self.temporal_patch_size = config.get_positive_int("temporal_patch_size", 2)
        # Without windowed blocks, a window is only the unit in which an image is cut into pieces.
        window_pixels = config.get_positive_int("window_size", 112) if spec.has_windows else 0
        self.window_side = max(window_pixels // self.token_side, 1)  # in tokens

        # The patch embedding is a 3-D convolution whose stride is its size: a matrix product.
        shape = hidden_size, 3, self.temporal_patch_size, self.patch_size, self.patch_size
        rows = TensorSlice(
            f"{scope.prefix}patch_embed.proj.weight", shape, 0, hidden_size, num_column_axes=4
        )
        self.patch_embed = scope.declare(
            Matrix(((rows,),), Split.REPLICATED, precision=Precision.EXACT)
        )
        self.patch_bias = None
        if spec.has_patch_bias:
            sizes = {"patch_embed.proj": hidden_size}
            self.patch_bias = scope.declare_vector(sizes, "bias", Split.REPLICATED)
        self.pos_embed = PositionEmbedding(config, scope) if spec.has_position_embedding else None
        self.input_size = rows.width + (self.pos_embed.size if self.pos_embed else 0)

        depth = config.get_positive_int("depth", 32, maximum=MAX_DEPTH)
        full_attention = range(depth)
        if spec.has_windows:
            full_attention = config.get("fullatt_block_indexes", list[int], [7, 15, 23, 31])
        self.blocks = [
            VisionBlock(config, spec, scope / "blocks" / index, index not in full_attention)
            for index in range(depth)
        ]
        merger_scope = (scope / "merger").renamed(spec.merger_names)
        self.merger = PatchMerger(config, merger_scope, spec.build_norm, out_hidden_size)
        self.deepstack = {  # the mergers, by the index of the block whose output each takes
            block_index: PatchMerger(
                config,
                scope / "deepstack_merger_list" / index,
                spec.build_norm,
                out_hidden_size,
                normalises_tokens=True,
            )
            for index, block_index in enumerate(_deepstack_indices(config, spec, depth))
        }
        self.output_size = out_hidden_size * (1 + len(self.deepstack))

        num_pairs = hidden_size // num_heads // 4  # for the row, and as many for the column
        theta = config.rope.get_positive_float("rope_theta", 10_000)
        frequencies = theta ** -(np.arange(num_pairs) / num_pairs)
        self.rope = Rope(tuple(frequencies.tolist()) * 2, axes=(0,) * num_pairs + (1,) * num_pairs)

        full = [index for index, block in enumerate(self.blocks) if not block.windowed]
        self.stages = [VisionStage(self, *bounds) for bounds in pairwise([None, *full, None])]

    def __call__(self, ops: Ops[T], patches: T) -> T:
        """Encode the patches from `patchify`, and return a row for each token."""
        return VisionStage(self, None, None)(ops, patches)

    def embed(self, ops: Ops[T], patches: T) -> T:
        """Turn the patches from `patchify` into the first block's hidden states."""
        if not self.pos_embed:
            return ops.linear(patches, self.patch_embed, self.patch_bias)
        pixels, weights = ops.split(patches, [self.patch_embed.in_features, self.pos_embed.size])
        x = ops.linear(pixels, self.patch_embed, self.patch_bias)
        return ops.add(x, self.pos_embed(ops, weights))

    def attend_one_head(self, ops: Ops[T], qkv: T) -> T:
        """Run the full attention between two stages, on one head's queries, keys and values."""
        queries, keys, values = ops.split(qkv, [self.head_dim] * 3)
        return ops.patch_attention(queries, keys, values, 1, self.head_dim**-0.5, False)

    def merge(self, ops: Ops[T], x: T, deepstack_states: list[T]) -> T:
        """Turn the outputs of the last block and the deepstack blocks into a row for each token."""
        pairs = zip(self.deepstack.values(), deepstack_states, strict=True)
        features = [merger(ops, states) for merger, states in pairs]
        return reduce(ops.concat, features, self.merger(ops, x))

    def patchify(self, image: NDArray[np.float32]) -> tuple[Patches, list[int]]:
        """Cut a [height, width, 3] image into patches, ordered by attention window.

        A patch's row has its pixels, and then the weights of any learned position embeddings.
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
        positions = cut_patches(grid, 1).reshape(-1, 2).astype(np.int64, copy=False)
        if self.pos_embed:
            pixels = np.hstack([pixels, self.pos_embed.bilinear_weights(positions)])
        window_sizes = np.unique_counts(window_ids).counts * merge**2
        patches = Patches(pixels, positions.ravel().tolist(), window_sizes.tolist())
        return patches, np.argsort(order).tolist()


BuildTower = Callable[[Scope], VisionTower]  # from the model's root scope


def tower_builder(
    config: Config, vision_config: Config, spec: TowerSpec, default_image_token_id: int
) -> BuildTower:
    """Return a function that builds the tower for the model that `config` describes."""
    text_config = config.flattened("text_config")
    last_token_id = text_config.get_positive_int("vocab_size") - 1
    token_id = config.get_positive_int(
        "image_token_id", default_image_token_id, maximum=last_token_id
    )
    hidden_size = text_config.get_positive_int("hidden_size")
    return lambda root: VisionTower(vision_config, spec, root / TOWER_NAME, hidden_size, token_id)


def _deepstack_indices(config: Config, spec: TowerSpec, depth: int) -> list[int]:
    """Return the indices of the blocks whose outputs go to the first decoder layers."""
    if not spec.has_deepstack:
        return []
    indices: list[int] = config.get("deepstack_visual_indexes", list[int], [])
    if indices != sorted(set(indices).intersection(range(depth))):
        raise config.error(f"deepstack_visual_indexes must rise, and be from 0 to {depth - 1}")
    return indices
