"""Runs the stages of a compile in order, for a language model or for any module."""
