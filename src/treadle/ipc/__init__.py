"""Starts child processes, and carries messages between processes."""
