"""The custom ops: the structures of a model that have tuned kernels."""
