"""Environments, algorithms, and the collection of batches. No torch, and no tokenizer."""
