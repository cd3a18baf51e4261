"""Batch jobs and the server on a Ray cluster. Ray schedules them, and starts again whatever dies."""
