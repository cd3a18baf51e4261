"""Runs many sequences in one loop, over a paged KV cache that they share."""
