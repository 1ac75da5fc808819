"""Runs a backend's operations one at a time, on numpy arrays."""

import numpy as np

from treadle.backends.base import Batch, Chunk
from treadle.backends.weights import Matrix, Split, TensorSlice, Vector


class OpRunner:
    """Loads arrays onto a backend as weights, and runs operations with them.

    It is the backend's TensorSource too.
    """

    def __init__(self, backend):
        self.backend = backend
        self._arrays = {}

    def dtype(self, rows):
        return self._arrays[rows.name].dtype

    def read(self, rows):
        flat = self._arrays[rows.name].reshape(-1, rows.shape[-1])
        return flat[rows.first_row : rows.first_row + rows.num_rows]

    def quantized(self, rows, transposed=False):
        return None

    def scales(self, rows):
        return np.ones((rows.num_rows, -(-rows.width // 64)), np.float32)

    def input_scale(self, rows):
        return None

    def _rows(self, array):
        name = str(len(self._arrays))
        self._arrays[name] = np.ascontiguousarray(array)
        return TensorSlice(name, array.shape, 0, array.size // array.shape[-1])

    def matrix(self, *experts, **kind):
        """Load and return a Matrix. Each expert is a list of arrays, which are stacked."""
        stacks = tuple(tuple(map(self._rows, parts)) for parts in experts)
        matrix = Matrix(stacks, Split.REPLICATED, **kind)
        self.backend.load(matrix, self)
        return matrix

    def vector(self, *parts):
        """Load and return a Vector of these arrays, end to end."""
        vector = Vector(tuple(map(self._rows, parts)), Split.REPLICATED)
        self.backend.load(vector, self)
        return vector

    def apply(self, operation, x):
        """Return the result of `operation(ops, x)`, for an operation that needs no KV cache."""
        return self.backend.compile_head(operation, x.shape[1])(x).copy()

    def on_batch(self, operation, rows, **kind):
        """Return a function that runs `operation(ops, x)` on one batch.

        It takes a (start, indices, blocks) for each chunk, and x is `rows` at those indices.
        """
        table = self.matrix([rows], **kind)
        run = self.backend.compile_trunk(lambda ops: operation(ops, ops.embed(table)))

        def step(*pieces):
            batch = Batch([], [], [], [])
            for start, indices, blocks in pieces:
                batch.tokens.extend(indices)
                batch.rope_positions.extend(range(start, start + len(indices)))
                batch.chunks.append(Chunk(start, len(indices), list(blocks)))
            return run(batch).copy()

        return step
