"""Runs several engines behind one port (data parallelism)."""
