"""Knows where CPython and NumPy keep things in memory, as their C headers publish it."""

import ctypes
import functools

import numpy as np

from paceline.compiler import journal
from paceline.compiler.code import Code, Ref

HEAD = object.__basicsize__
"""Is where an object's own fields begin. A float and a NumPy scalar have their value there."""
TYPE, TUPLE_ITEMS = HEAD - 8, tuple.__basicsize__
ARRAY_DATA, ARRAY_NDIM, ARRAY_SHAPE, ARRAY_STRIDES, _, ARRAY_DTYPE, ARRAY_FLAGS = range(HEAD, HEAD + 56, 8)
DTYPE_CHAR, DTYPE_ORDER = HEAD + 9, HEAD + 10
PACKED, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400

_NEW_FROM_DESCR, _SET_BASE_OBJECT = 94, 282
_UFUNC_LOOPS, _UFUNC_DATA = HEAD + 16, HEAD + 24


def has_flags(c: Code, array: Ref, flags: int) -> Ref:
    found = c.binary("and", "i32", c.load(c.add(array, ARRAY_FLAGS), "i32"), flags)
    return c.compare("eq", found, flags, "i32")


def new_array(c: Code, dtype: np.dtype, shape: tuple[Ref, ...], strides: Ref = 0, data: Ref = 0) -> Ref:
    """Returns a new `ndarray`, with memory of its own unless `data` is given."""
    c.call("void", "@Py_IncRef", descriptor := id(np.dtype(dtype.char)))
    layout = ("i32", len(shape)), c.words(*shape), strides, data, ("i32", 0 if data == 0 else WRITEABLE)
    return journal.keep(
        c, c.call("i64", _numpy_function(_NEW_FROM_DESCR), id(np.ndarray), descriptor, *layout, 0)
    )


def new_view(
    c: Code, dtype: np.dtype, shape: tuple[Ref, ...], strides: tuple[Ref, ...], data: Ref, owner: Ref
) -> Ref:
    view = new_array(c, dtype, shape, c.words(*strides), data)
    c.call("void", "@Py_IncRef", owner)
    c.require(c.compare("eq", c.call("i32", _numpy_function(_SET_BASE_OBJECT), view, owner), 0, "i32"))
    with c.only_if(c.negate(has_flags(c, owner, WRITEABLE))):
        flags = c.add(view, ARRAY_FLAGS)
        c.store(flags, c.binary("and", "i32", c.load(flags, "i32"), ~WRITEABLE), "i32")
    return view


def inner_loop(ufunc: np.ufunc, dtypes: tuple[np.dtype, ...]) -> tuple[int, int] | None:
    """Returns NumPy's own function for these dtypes, and its last argument. So results are NumPy's."""
    chars = "".join(dtype.char for dtype in dtypes)
    if (signature := f"{chars[: ufunc.nin]}->{chars[ufunc.nin :]}") not in ufunc.types:
        return None
    offset = 8 * ufunc.types.index(signature)
    loops, data = _word_at(id(ufunc) + _UFUNC_LOOPS), _word_at(id(ufunc) + _UFUNC_DATA)
    if not (loops and _word_at(loops + offset)):
        return None
    return _word_at(loops + offset), _word_at(data + offset) if data else 0


@functools.cache
def random_function(name: str) -> int:
    """Returns one of the functions that NumPy exports for drawing from a bit generator."""
    library = ctypes.CDLL(np.random._generator.__file__)  # noqa: SLF001
    return ctypes.cast(getattr(library, f"random_{name}"), ctypes.c_void_p).value or 0


def _numpy_function(index: int) -> int:
    return _word_at(_numpy_table() + 8 * index)


@functools.cache
def _numpy_table() -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]  # noqa: SLF001
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)


def _word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value
