"""Compiles a language model and continues a text. Usage: generate.py [MODEL]"""

import sys

import qcompile

artifact = qcompile.compile(sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2", precision="fp32")
for piece in qcompile.load(artifact).stream("The history of the bicycle", max_new_tokens=30, raw=True):
    print(piece, end="", flush=True)
print()
