"""Finds and reads what is compiled: checkpoints, adapters and models in memory."""
