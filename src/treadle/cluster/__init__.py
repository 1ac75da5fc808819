"""Ranks, replicas, and the hand-over of KV blocks between instances."""
