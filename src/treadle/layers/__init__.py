"""Defines the layers that the model families in `treadle.models` are built from."""
