"""What the backends share: the calls of a step, and which of them can share a dispatch."""
