"""Continuous batching: runs many sequences in one loop, over a paged KV cache that they share.

A *step* is one forward pass, and a *row* is one token in its batch. A *job* is one sequence. A *request* is all the
jobs of one call, such as a list of prompts or the choices of one HTTP request.
"""
