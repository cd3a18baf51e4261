"""Exports a model as a graph, and checks the rewritten graph against the model."""
