"""Our CPU operators as C++, for a package.

Note [Recorded operators]
A kernel is one native function of addresses and sizes, but Python chooses it, allocates for it and checks its
operands. None of that is written a second time. The operator's own Python runs on fake tensors whose sizes
and addresses are symbols, and each allocation, launch and ATen call becomes a line of C++. Where it branches
on a symbol, such as a size or what a kernel returned, it runs again to take the other branch. What it raises,
the C++ throws. Only `Axis`, which outlives a call, has a native twin.

So an operator can be packaged if its Python does not loop over a dynamic size, and keeps state only by
`Axis.derive`. `substitutes.py` lists all that is done differently.
"""
