"""Records a function as a `Program`. This is the package's entry point."""

import ctypes
import functools
import itertools
import platform
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Parameter

from paceline.jit.calls import BoundKernel, Call, Check
from paceline.runtime import threads
from paceline.tape import planning
from paceline.tape.attention import FusedAttention
from paceline.tape.kernels import interpreter
from paceline.tape.linking import LinkedTape, aligned_zeros
from paceline.tape.recording import TapeRecorder
from paceline.tape.tape import Instruction, TorchCall
from paceline.tape.views import View
from paceline.trace_guard import torch_modes

_LARGE_ARENA = 2**23


def record(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    state: Sequence[Tensor],
    inputs: Sequence[Tensor],
    recorder: TapeRecorder | None = None,
) -> "Program":
    """Runs `function(inputs)` once, undoes its effects on `state` and the RNG, and returns it as a program.

    Args:
        state: the tensors that outlive a call, such as weights. The program reads and changes them in place.
        inputs: examples of the tensors that differ at each call. The program works on copies of them.
        recorder: a new recorder of `state`, for a function that adds instructions to the tape itself.
    """
    recorder = recorder or TapeRecorder(state)
    copies = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in inputs]
    for index, copy in enumerate(copies):
        recorder.tape.read_input(recorder.view(copy, is_new=True), index)
    with torch_modes.restoring(state), FusedAttention(), recorder:
        results = function(copies)
    return Program(recorder, results, state, len(inputs))


class Program:
    """Repeats a recorded function. Its `fallbacks` name the operations that torch still has to run.

    The tape holds raw addresses, so the program keeps alive every storage that the tape uses.
    """

    def __init__(
        self, recorder: TapeRecorder, results: Sequence[Tensor], state: Sequence[Tensor], input_count: int
    ) -> None:
        self._keep_results(recorder, results)
        self.fallbacks = list(recorder.fallbacks)
        self.entries, size = planning.plan(recorder.tape.entries, has_threads=threads.for_tapes() > 1)
        self._state_blocks, self._draws = recorder.state_blocks, recorder.draws
        self._arena = torch.from_numpy(aligned_zeros(size)).untyped_storage()
        self._should_trim_heap = size >= _LARGE_ARENA and platform.libc_ver()[0] == "glibc"
        self._inputs = np.zeros(input_count, np.int64)
        self._inputs_address = self._inputs.ctypes.data
        self._layout = _layout_of(state)
        written = {block for x in self.entries if isinstance(x, Instruction) for block in x.written}
        parameters = [i for i, tensor in enumerate(state) if isinstance(tensor, Parameter)]
        self._changed = [i for i in parameters if self._state_blocks[i] in written]
        others = set(recorder.external_blocks).difference(self._state_blocks)
        self._others = [(block.storage, block.size) for block in others if block.storage is not None]
        self._link(state)

    def fits(self, state: Sequence[Tensor]) -> bool:
        """Returns whether the program can run on this state. For new addresses or threads, it relinks."""
        if self._addresses_of(state) == self._addresses and threads.for_tapes() == self._most_threads:
            return True
        if _layout_of(state) != self._layout or any(x.nbytes() < size for x, size in self._others):
            return False
        self._link(state)
        return True

    def run(self, state: Sequence[Tensor], inputs: list[Tensor], rows: Tensor | None = None) -> list[Tensor]:
        """Returns the function's results. With `[steps, batch]` rows, they are the last step's.

        The caller ensures that the state `fits`, that the inputs are contiguous and have the recorded shapes
        and dtypes, and that `rows` are int64 and in range.
        """
        self.run_in_place(inputs, rows)
        increment_version([state[i] for i in self._changed])  # Autograd would not notice otherwise.
        scalars = self._scalars.clone().unbind()
        return [scalars[result] if isinstance(result, int) else result.clone() for result in self._results]

    @functools.cached_property
    def live_results(self) -> list[Tensor]:
        """Lists the tensors that each run writes its results to."""
        return [self._scalars[result] if isinstance(result, int) else result for result in self._results]

    def run_in_place(self, inputs: list[Tensor], rows: Tensor | None) -> None:
        """Does what `run` does, but leaves the results in `live_results`, and does not tell autograd."""
        self._inputs[:] = list(map(Tensor.data_ptr, inputs))
        for address, steps in self._split(rows):
            self._run_steps(address, steps)

    def bind(self, inputs: list[Tensor], rows: Tensor | None) -> list[Call]:
        """Returns calls that do `run_in_place`, for as long as the state `fits`."""
        if len(self.parts) > 1 or not isinstance(tape := self.parts[0], LinkedTape):
            return [functools.partial(self.run_in_place, inputs, rows)]
        addresses = np.array([*map(Tensor.data_ptr, inputs)], np.int64)
        calls: list[Call] = []
        for address, steps in self._split(rows):
            kernel, arguments = tape.call(addresses.ctypes.data, address, 0, steps)
            run = BoundKernel(kernel, *arguments, owners=(self, tape, addresses, inputs, rows))
            calls += [*self._draws.calls(steps), run, Check(run, interpreter.SUCCESS, tape.error_at)]
        return calls

    def step(self) -> None:
        """Runs a function that has no inputs or results, with less overhead. Its state must still fit."""
        self._run_steps(0, 1)

    def _split(self, rows: Tensor | None) -> list[tuple[int, int]]:
        """Returns the address and the number of each run of lines whose random numbers are drawn at once."""
        if rows is None:
            return [(0, 1)]
        steps, start, line_bytes, most = len(rows), rows.data_ptr(), 8 * rows.shape[1], self._draws.max_steps
        return [(start + done * line_bytes, min(most, steps - done)) for done in range(0, steps, most)]

    def _run_steps(self, rows: int, steps: int) -> None:
        if self._should_trim_heap:  # The torch steps that came first left about as much as the arena takes.
            self._should_trim_heap = False
            ctypes.CDLL(None).malloc_trim(0)
        for draw in self._draws.calls(steps):
            draw()
        at_once = steps if len(self.parts) == 1 else 1
        for first in range(0, steps, at_once):
            for part in self.parts:
                if not isinstance(part, LinkedTape):
                    part()  # None of a torch call's tensors requires a gradient.
                    continue
                kernel, arguments = part.call(self._inputs_address, rows, first, first + at_once)
                if (failed := kernel(*arguments)) != interpreter.SUCCESS:
                    raise part.error_at(failed)

    def _keep_results(self, recorder: TapeRecorder, results: Sequence[Tensor]) -> None:
        """Records copies of the results. Scalars share one tensor, so that returning them takes one clone."""
        self._scalars = torch.zeros(len(results), dtype=torch.float32)
        self._results: list[int | Tensor] = []
        for index, result in enumerate(results):
            is_scalar = result.ndim == 0 and result.dtype == torch.float32
            target = self._scalars[index] if is_scalar else torch.empty_like(result)
            recorder.tape.copy_with_fallback(recorder.tape.constant(target), recorder.view(result))
            self._results.append(index if is_scalar else target)

    def _addresses_of(self, state: Sequence[Tensor]) -> list[int]:
        return [*map(Tensor.data_ptr, state), *[storage.data_ptr() for storage, _ in self._others]]

    def _link(self, state: Sequence[Tensor]) -> None:
        """Encodes the tape with the present addresses, as runs of instructions between torch calls."""
        for block, tensor in zip(self._state_blocks, state, strict=True):
            block.storage = tensor.untyped_storage()
        parts: list[Callable[[], object] | LinkedTape] = []
        most_threads = threads.for_tapes()
        for _, group in itertools.groupby(self.entries, type):
            entries = list(group)
            if instructions := [entry for entry in entries if isinstance(entry, Instruction)]:
                parts.append(LinkedTape(instructions, self.address_of, most_threads))
            calls = [entry for entry in entries if isinstance(entry, TorchCall)]
            parts += [call.bind(*map(self._tensor, call.views)) for call in calls]
        self.parts, self._addresses, self._most_threads = parts, self._addresses_of(state), most_threads

    def _locate(self, view: View) -> tuple[torch.UntypedStorage, int]:
        """Returns the view's storage, and its offset there in bytes."""
        block, offset = view.block, view.offset * view.dtype.itemsize
        return (self._arena, block.start + offset) if block.storage is None else (block.storage, offset)

    def address_of(self, view: View) -> int:
        storage, offset = self._locate(view)
        return storage.data_ptr() + offset

    def _tensor(self, view: View) -> Tensor:
        storage, offset = self._locate(view)
        empty = torch.empty(0, dtype=view.dtype)
        return empty.set_(storage, offset // view.dtype.itemsize, view.shape, view.strides)


def _layout_of(state: Sequence[Tensor]) -> list[object]:
    """Returns all that the tape assumes of the state except its addresses, such as what shares memory."""
    storages: dict[torch.UntypedStorage, int] = {}
    layout: list[object] = []
    for tensor in state:
        storage = tensor.untyped_storage()
        memory = (storages.setdefault(storage, len(storages)), storage.nbytes(), tensor.storage_offset())
        layout.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, *memory))
    return layout
