"""Measures a model's quality and a server's speed."""
