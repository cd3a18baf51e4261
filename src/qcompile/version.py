"""The version of qcompile. It stands alone so that any layer can import it."""

__version__ = "0.1.0"
