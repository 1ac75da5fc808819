"""Runs one or more engines behind one port, each in a process of its own."""
