"""`qcompile eval`: how far an artifact is from its source model. docs/quantization.md has the method."""
