"""The vision side of a multimodal model: its processor, its tower and its projector."""
