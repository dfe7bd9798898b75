"""Runs a function of small CPU tensors without Python or torch's dispatch, and without a C++ compiler.

    program = paceline.tape.program.record(function, state, inputs)
    results = program.run(state, other_inputs)

`recording` runs the function once and notes its operations on a `tape`, a list of instructions. `layers`,
`lowerings` and `decompositions` translate each operation, and torch still runs those that none covers.
`planning` optimises the tape and assigns its memory, and the interpreter in `kernels` executes it, on several
threads if `tasks` finds enough work for them. A program repeats none of the function's Python, so the caller
checks with `trace_guard` that the recording still holds.

This file imports nothing, so that importing `kernels.acting` does not load the rest.
"""
