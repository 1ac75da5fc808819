"""Moves KV blocks between an engine and a disk or another instance."""
