"""Defines the layers that the model families in `treadle.models` are built from.

A layer holds no values. Building it declares its weights in a `Scope`, by their names and shapes in
the checkpoint, and a backend loads them later. Calling it computes through `Ops`.

The order in which weights are declared is part of the fingerprint that two servers compare before
they transfer KV blocks, so it must not change.
"""
