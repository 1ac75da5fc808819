"""Provides the Python API, which follows vLLM's."""
