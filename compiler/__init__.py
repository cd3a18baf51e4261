"""Turns a checkpoint into an artifact. `pipelines/language_model.py` lists the stages."""
