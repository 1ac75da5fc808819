"""Reads llama.cpp's GGUF files, which hold a model's config, tokenizer and weights in one.

repository.py finds the files, and header.py parses them. config.py translates their metadata, which
metadata.py reads, with each family's part from architectures.py. tensors.py serves their tensors
under the names that models declare, which names.py translates. blocks.py knows the types.
"""
