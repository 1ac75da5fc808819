"""Runs one model on several ranks, on one machine or on Ray (tensor and expert parallelism)."""
