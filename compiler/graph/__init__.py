"""The exported graph, and the tools that passes use to inspect and change it."""
