"""Compiles any torch module: `compile_module`, and the backend of `torch.compile`."""
