"""Puts the launches of our Triton kernels into the code that Inductor generates."""
