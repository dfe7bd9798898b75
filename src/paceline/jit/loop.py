"""Holds the machine code that plays a `CallList`. LLVM builds it in milliseconds, so it needs no cache."""

import functools

import llvmlite.binding as llvm

RESULT_WORDS = 4
"""A kernel's memory starts with so many words for its result, and then has one for each argument."""

# A row of the table is a function, its two arguments, and how many rows to jump if it returns true. A jump
# of 0 stops the loop. `thread` holds Python's thread state while the GIL is released, and else 0. The GIL
# changes hands only between a kernel and a call of Python.
_LOOP = """
declare i64 @PyObject_CallNoArgs(i64)
declare void @Py_DecRef(i64)
declare void @PyEval_RestoreThread(i64)
declare i32 @PyErr_CheckSignals()

define void @take_gil(i64* %thread) {
  %state = load i64, i64* %thread
  %is_held = icmp eq i64 %state, 0
  br i1 %is_held, label %end, label %take
take:
  call void @PyEval_RestoreThread(i64 %state)
  store i64 0, i64* %thread
  br label %end
end:
  ret void
}

define i1 @call_object(i64* %thread, i64 %callable, i64 %unused) {
  call void @take_gil(i64* %thread)
  %result = call i64 @PyObject_CallNoArgs(i64 %callable)
  call void @Py_DecRef(i64 %result)
  %has_raised = icmp eq i64 %result, 0
  ret i1 %has_raised
}

define i1 @call_function(i64* %thread, [3 x i64]* %words, i64 (i64, i64)* %function) {
  call void @take_gil(i64* %thread)
  %all = load [3 x i64], [3 x i64]* %words
  %first = extractvalue [3 x i64] %all, 1
  %second = extractvalue [3 x i64] %all, 2
  %result = call i64 %function(i64 %first, i64 %second)
  %address = bitcast [3 x i64]* %words to i64*
  store i64 %result, i64* %address
  %has_raised = icmp slt i64 %result, 0
  ret i1 %has_raised
}

define i1 @differs(i64* %thread, i64* %address, i64 %expected) {
  %found = load i64, i64* %address
  %differs = icmp ne i64 %found, %expected
  ret i1 %differs
}

define i1 @always(i64* %thread, i64 %unused, i64 %unused_too) {
  ret i1 true
}

define i1 @clear(i64* %thread, i64* %turn, i64 %unused) {
  store i64 0, i64* %turn
  ret i1 false
}

define i1 @is_interrupted(i64* %thread, i64* %turn, i64 %mask) {
  %now = load i64, i64* %turn
  %masked = and i64 %now, %mask
  %is_due = icmp eq i64 %masked, %mask
  br i1 %is_due, label %look, label %end
look:
  call void @take_gil(i64* %thread)
  %status = call i32 @PyErr_CheckSignals()
  %has_raised = icmp ne i32 %status, 0
  ret i1 %has_raised
end:
  ret i1 false
}

define i1 @has_next_turn(i64* %thread, i64* %turn, i64* %turns) {
  %now = load i64, i64* %turn
  %next = add i64 %now, 1
  store i64 %next, i64* %turn
  %count = load i64, i64* %turns
  %has_next = icmp slt i64 %next, %count
  ret i1 %has_next
}

%Row = type {i1 (i64*, i64, i64)*, i64, i64, i64}

define i64 @play(%Row* %table, i64 %count) {
entry:
  %thread = alloca i64
  store i64 0, i64* %thread
  br label %next
next:
  %index = phi i64 [0, %entry], [%following, %body], [%target, %jump]
  %is_over = icmp eq i64 %index, %count
  br i1 %is_over, label %end, label %body
body:
  %address = getelementptr %Row, %Row* %table, i64 %index
  %row = load %Row, %Row* %address
  %function = extractvalue %Row %row, 0
  %first = extractvalue %Row %row, 1
  %second = extractvalue %Row %row, 2
  %jumps = call i1 %function(i64* %thread, i64 %first, i64 %second)
  %following = add i64 %index, 1
  br i1 %jumps, label %jump, label %next
jump:
  %distance = extractvalue %Row %row, 3
  %target = add i64 %index, %distance
  %stops = icmp eq i64 %distance, 0
  br i1 %stops, label %end, label %next
end:
  call void @take_gil(i64* %thread)
  ret i64 %index
}
"""

# Numba's functions first take where to put their result and their exception. They return 0 or -2 on success.
_KERNEL_CALL = """
declare i64 @PyEval_SaveThread()

define i1 @call_kernel(i64* %thread, i64* %words, i32 (i64*, i64*{kinds})* %kernel) {{
  %exception = alloca i64
  %state = load i64, i64* %thread
  %is_held = icmp eq i64 %state, 0
  br i1 %is_held, label %release, label %call
release:
  %released = call i64 @PyEval_SaveThread()
  store i64 %released, i64* %thread
  br label %call
call:
  {loads}
  %status = call i32 %kernel(i64* %words, i64* %exception{arguments})
  %is_not_ok = icmp ne i32 %status, 0
  %is_not_none = icmp ne i32 %status, -2
  %has_raised = and i1 %is_not_ok, %is_not_none
  ret i1 %has_raised
}}
"""
_LOAD = """
  %word{i} = getelementptr i64, i64* %words, i64 {i}
  %address{i} = bitcast i64* %word{i} to {kind}*
  %x{i} = load {kind}, {kind}* %address{i}
"""


def address_of(function: str) -> int:
    """Returns the address of one of the loop's functions."""
    return _address_in(_LOOP, function)


@functools.cache
def kernel_caller(kinds: tuple[str, ...]) -> int:
    """Returns the address of a function that calls a kernel whose arguments have these LLVM types."""
    numbered = list(enumerate(kinds, RESULT_WORDS))
    source = _KERNEL_CALL.format(
        kinds="".join(f", {kind}" for kind in kinds),
        loads="".join(_LOAD.format(i=i, kind=kind) for i, kind in numbered),
        arguments="".join(f", {kind} %x{i}" for i, kind in numbered),
    )
    return _address_in(source, "call_kernel")


@functools.cache
def _address_in(source: str, function: str) -> int:
    return int(_compile(source).get_function_address(function))


@functools.cache  # The code lives only as long as its engine.
def _compile(source: str) -> llvm.ExecutionEngine:
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    return engine
