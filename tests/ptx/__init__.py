"""Runs the code that a GPU would run, on the CPU.

Triton compiles each kernel to PTX, and loads and launches it as it always does. But the driver that it calls
is `libcuda.cpp`, which interprets the PTX with programs and warps in shuffled order, and checks each access.

    driver.py       Builds that library and points Triton at it
    inductor.py     Makes Inductor's own kernels take the same route
    assembler.py    PTX, as a listing of numbered registers
    libcuda.cpp     The driver's entry points, and the order in which threads run
    instructions.h  What each instruction does. Add a missing one there
    memory.h        The checks of bounds, alignment and races
    numbers.h       PTX's types, and their rounding
"""
