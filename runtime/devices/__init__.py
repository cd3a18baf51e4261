"""The CPU and the GPUs of this machine: what they can do, their memory, and which of them gets a model."""
