"""Lowers the rewritten graph to linalg, and reads that IR again for users who study or edit it."""
