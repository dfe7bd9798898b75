"""Compiles a subset of Python and NumPy to machine code that works on the program's own objects.

The compiler interprets the source with values whose types are known and whose contents are registers. The
code that it leaves checks the type of all that it reads, and notes all that it changes. So it can give up at
any point: the changes are then undone, and Python runs the function instead.
"""
