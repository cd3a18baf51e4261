"""Checks what the caller asked for, and tells whether an artifact already answers it."""
