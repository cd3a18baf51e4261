"""How weights and the KV cache are stored, and how floats are rounded to those formats."""
