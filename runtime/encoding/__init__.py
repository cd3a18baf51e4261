"""The steps of a model that embeds or scores texts: their arguments, and the pooling of their results."""
