"""Reads llama.cpp's GGUF files, which hold a model's config, tokenizer and weights in one.

repository.py finds the files, header.py parses them, config.py translates their metadata, and
tensors.py serves their tensors under the names that models declare. blocks.py knows the types.
"""
