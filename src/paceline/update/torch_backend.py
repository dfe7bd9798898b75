"""A step as one of torch's own graphs: for Inductor to compile, for CUDA to capture, or both."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.cuda_graphs import Capturing
from paceline.update import compat
from paceline.update.capture import CapturedStep
from paceline.update.step import rows_of
from paceline.update.trace import by_rule
from paceline.update.traced import Function


class CompileError(RuntimeError):
    """The step was traced, but the compiler could not build it."""


def missing_compiler() -> str | None:
    """The name of the C++ compiler that Inductor would call, if there is none."""
    default = "clang++" if shutil.which("clang++") and not shutil.which("g++") else "g++"
    name = os.environ.get("CXX") or default
    return None if shutil.which(name) else name


@dataclasses.dataclass
class TorchGraph:
    function: Callable[..., Sequence[Tensor]]
    uncaptured: Callable[..., Sequence[Tensor]]

    def fits(self, held: Sequence[Tensor]) -> bool:
        return True

    @torch.no_grad()
    def __call__(
        self, held: Sequence[Tensor], batch: Sequence[Tensor], rows: Tensor | None
    ) -> Sequence[Tensor]:
        if rows is None:
            return self.function(*held, *batch)
        for line in rows:
            results = self.function(*held, *(rows_of(leaf, line) for leaf in batch))
        return results


class TorchBackend:
    runs_for_real = False

    def __init__(self, compiler: compat.Compiler | None, capturing: Capturing | None) -> None:
        self._compiler, self._capturing = compiler, capturing
        self._loops: list[Any] = []

    def build(self, function: Function, held: list[Tensor], batch: list[Tensor]) -> TorchGraph:
        from paceline.update.scan import traced_with

        def step(*tensors: Tensor) -> list[Tensor]:
            return function(tensors[: len(held)], tensors[len(held) :], by_rule)

        with traced_with(self._compiled, self._loops):
            graph = self._compiled(step, held + batch)
        return TorchGraph(
            CapturedStep(graph, len(held), self._capturing) if self._capturing else graph, graph
        )

    def _compiled(self, function: Callable[..., Any], inputs: list[Tensor]) -> Any:
        from paceline.update.rewrites import REWRITES

        # Separate stand-ins, so that batch entries that happen to share memory are not taken to always.
        examples = [torch.empty_like(tensor, requires_grad=False) for tensor in inputs]
        graph = compat.trace(function, examples, REWRITES)
        try:
            with torch.no_grad():
                return self._compiler(graph, examples) if self._compiler else graph
        except Exception as error:
            raise CompileError(str(error)) from error
