"""Reads GGUF files. docs/gguf.md says what is read, and how it runs."""
