"""Turns a checkpoint into an artifact. `pipelines/language_model.py` lists the stages."""

import os

# Quantizing is many short parallel loops. Between them, OpenMP's threads would spin on the cores that their own peers
# need whenever other work is running. OpenMP reads this when torch is first imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
