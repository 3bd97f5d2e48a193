"""`python -m sparse_dispatch check`."""
