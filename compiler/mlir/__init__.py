"""Writing and editing MLIR."""
