"""Translates, ignores or refuses the settings of other engines, for the command line and LLM."""
