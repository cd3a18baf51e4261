"""The part of the GPU kit that runs on the machine with the card. It needs no compiler. See docs/gpu-benchmarks.md."""
