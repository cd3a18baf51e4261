"""Turns a checkpoint into an artifact. `pipeline.py` lists the stages."""
