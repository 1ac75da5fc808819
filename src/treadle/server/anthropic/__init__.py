"""Implements Anthropic's Messages API."""
