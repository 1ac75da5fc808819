"""Converts between text and tokens: tokenizers, chat templates, output parsers and grammars."""
