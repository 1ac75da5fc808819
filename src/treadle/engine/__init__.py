"""Schedules requests and runs the model on them."""
