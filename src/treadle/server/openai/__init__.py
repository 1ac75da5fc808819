"""Implements the OpenAI API: chat completions, completions and the list of models."""
