"""Answers a file of prompts of any length, in order, so that a job that was killed can go on."""
