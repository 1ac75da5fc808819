"""Schedules requests and runs the model on them. `engine.py` has the step loop."""
