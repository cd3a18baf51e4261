"""Runs the compiled step on a device, and owns the state that it keeps there."""
