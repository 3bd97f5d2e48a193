"""Passes that keep faults of Inductor out of compiled graphs. Each names its fault, as seen on torch 2.13."""
