"""Pictures in prompts: reading them, cutting them into tiles, and the vision tower that makes rows of those."""
