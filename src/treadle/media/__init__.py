"""Fetches, decodes and resizes the images in requests."""
