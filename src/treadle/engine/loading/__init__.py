"""Builds an engine from a checkpoint: chooses the backend, plans memory and loads the weights."""
