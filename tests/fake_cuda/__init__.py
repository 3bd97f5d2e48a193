"""Inductor's CUDA code for whole models, from a torch that was built without CUDA.

`python -m fake_cuda MODEL` prints the launches, and with `--code` the code. It takes a process of its own,
since the device cannot be taken away again.
"""
