"""Training and evaluation.

`loop` is the algorithm, and `steps` what its steps share. `run` takes a run from its start to its end, with the parts
that `loading` has built through `setup`. `keywords` and `background` serve calls from Python.
"""
