"""Measures artifacts: `qcompile bench` and `qcompile profile`."""
