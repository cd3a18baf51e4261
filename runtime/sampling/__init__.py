"""Picks each next token from the logits, within the caller's settings and any grammar."""
