"""Tool calls: how a model writes them, the grammar that holds them to their schemas, and reading them."""
