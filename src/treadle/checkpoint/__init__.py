"""Reads models as they are published."""
