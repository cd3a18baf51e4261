"""Picks each row's token on the GPU, in two launches whose time hardly depends on the logits.

The first (`sort.py`) gives each *chunk* of a row's logits a workgroup, which finds its largest. For a row that samples,
it also sorts the chunk in workgroup memory and sums its weights. What passes top-k, top-p or min-p is then a prefix of
each chunk.

The second (`pick.py`) gives each row a workgroup, and each chunk a thread. They bisect for the logit at which a filter
cuts, each by searching its own chunk, so they read few of the logits.

There are no atomics, and every sum has a fixed order.
"""
