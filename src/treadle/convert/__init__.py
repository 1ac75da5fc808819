"""Writes FP8 checkpoints in the published formats."""
