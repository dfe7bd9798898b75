"""Samples the actions of a built-in head in kernels, from the outputs of its network."""

import copy
import math
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from gymnasium import Space
from numpy.random import Generator
from torch import Tensor

from paceline.collect.actors.colored_noise import colored
from paceline.collect.columns import Rollout
from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel, Call
from paceline.jit.copies import copying
from paceline.nn import heads
from paceline.nn.heads import CategoricalHead, CompositeHead, EpsilonGreedyHead, GaussianHead
from paceline.specs import spaces, tree
from paceline.specs.tree import Tree
from paceline.tape.kernels import acting

EMPTY = np.zeros(0, np.float32)  # A kernel takes this in place of an optional array.


class HeadSampler:
    """Fills a row of its columns at a time, with samples, or with no `rng` the modes."""

    def __init__(self, head: heads.Head, space: Space, outputs: np.ndarray, rng: Generator | None) -> None:
        self._shape, self._dtype = (len(outputs), *head.shape), space.dtype
        self._width, self._is_one_choice = math.prod(head.shape), getattr(head, "single", False)
        self.mask = np.ones((len(outputs), head.size), bool)
        self._draw: Callable[..., np.ndarray] | None
        self._head: tuple[object, ...]
        self._color = head.noise_color if isinstance(head, GaussianHead) else None
        if isinstance(head, CategoricalHead):
            self._kernel, self._raw_dtype = acting.categorical, "int64"
            self._draw = rng.random if rng else None
            epsilon = numpy_view(head.epsilon) if isinstance(head, EpsilonGreedyHead) else EMPTY
            self._head = (outputs, self.mask, np.array(head.sizes), numpy_view(head.starts), epsilon)
        else:
            assert isinstance(head.mapping, Tensor)
            self._kernel, self._raw_dtype = acting.gaussian, "float32"
            self._draw = rng.standard_normal if rng else None
            log_std = numpy_view(head.log_std) if isinstance(head, GaussianHead) else EMPTY
            self._head = (outputs, log_std, getattr(head, "bounded_mean", False), numpy_view(head.mapping))

    def allocate(self, steps: int) -> Rollout:
        """Returns new columns, and makes room for their `noises`."""
        shape = (steps, self._shape[0], self._width)
        action, self.raw = np.empty(shape, self._dtype), np.empty(shape, self._raw_dtype)
        log_prob, noise = np.empty(shape[:2], np.float32), np.empty(shape) if self._draw else None
        self.noises = [] if noise is None else [noise]
        self._arguments = (*self._head, noise, action, self.raw, log_prob)
        sampled = {"raw_action": self.raw[..., 0] if self._is_one_choice else self.raw, "log_prob": log_prob}
        return {"action": action.reshape(steps, *self._shape)} | (sampled if self._draw else {})

    def draw_noise(self) -> None:
        if self._draw:
            noise = self._draw(out=self.noises[0])
            if self._color is not None:
                noise[...] = colored(torch.from_numpy(noise), self._color)

    def sample(self, t: int) -> None:
        self._kernel(t, *self._arguments)

    def bind(self) -> list[Call]:
        """Returns calls that do `sample(0)`."""
        return [BoundKernel(self._kernel, 0, *self._arguments)]

    def twin(self) -> Self:
        """Returns a sampler that reads the same outputs and mask, and can have columns of its own."""
        return copy.copy(self)

    def mask_targets(self, mask: Tree) -> list[tuple[np.ndarray, list[np.ndarray]]]:
        """Returns the arrays to fill before each step, each with the parts of `mask` that go into it."""
        return [(self.mask, tree.leaves(mask))]


class CompositeSampler:
    """Samples a Dict or Tuple action, with one `HeadSampler` for its choices and one for its numbers."""

    def __init__(self, head: CompositeHead, outputs: np.ndarray, rng: Generator | None) -> None:
        self._layout = layout = head.layout
        self._rows, self._outputs = len(outputs), outputs[:, head.choices.size if head.choices else 0 :]
        self._box_outputs = self._outputs.copy()
        self._samplers: list[HeadSampler] = []
        if head.choices and layout.choice_space is not None:  # It reads only as many outputs as options.
            self._samplers.append(HeadSampler(head.choices, layout.choice_space, outputs, rng))
        if head.box and layout.box_space is not None:
            self._samplers.append(HeadSampler(head.box, layout.box_space, self._box_outputs, rng))

    def allocate(self, steps: int) -> Rollout:
        layout, parts = self._layout, [sampler.allocate(steps) for sampler in self._samplers]
        self.noises = [noise for sampler in self._samplers for noise in sampler.noises]
        self.raw = self._samplers[-1].raw  # This is the whole raw action if there are no choices.
        columns = {"action": spaces.zeros(layout.space, steps, self._rows)}
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []
        self._log_probs: list[np.ndarray] = []
        for part, paths in zip(parts, filter(None, (layout.discrete, layout.boxes)), strict=True):
            targets = [tree.get(columns["action"], path).reshape(steps, self._rows, -1) for path in paths]
            self._copies += zip(targets, _split_like(targets, part["action"]), strict=True)
        if "raw_action" in parts[0]:
            raws = [part["raw_action"] for part in parts]
            raw = np.empty((steps, self._rows, sum(x.shape[-1] for x in raws)), np.float32)
            self._copies += zip(_split_like(raws, raw), raws, strict=True)
            self._log_probs = [part["log_prob"] for part in parts]
            columns |= {"raw_action": raw, "log_prob": self._log_probs[0]}
        return columns

    def draw_noise(self) -> None:
        for sampler in self._samplers:
            sampler.draw_noise()

    def sample(self, t: int) -> None:
        self._box_outputs[...] = self._outputs
        for sampler in self._samplers:
            sampler.sample(t)
        for target, source in self._copies:
            target[t] = source[t]
        for other in self._log_probs[1:]:
            self._log_probs[0][t] += other[t]

    def bind(self) -> list[Call]:
        calls = [copying(self._box_outputs, self._outputs)]
        calls += [call for sampler in self._samplers for call in sampler.bind()]
        calls += [copying(target[0], source[0]) for target, source in self._copies]
        return calls + [BoundKernel(_add, self._log_probs[0][0], other[0]) for other in self._log_probs[1:]]

    def twin(self) -> Self:
        twin = copy.copy(self)
        twin._samplers = [sampler.twin() for sampler in self._samplers]  # noqa: SLF001
        return twin

    def mask_targets(self, mask: Tree) -> list[tuple[np.ndarray, list[np.ndarray]]]:
        whole, options = self._samplers[0].mask, self._layout.options
        if not spaces.has_mask_for_each_part(mask, self._layout.space):
            return [(whole, tree.leaves(mask))]
        targets = dict(zip(options, np.split(whole, np.cumsum([*options.values()])[:-1], 1), strict=True))
        return [(targets[path], [part]) for path, part in tree.items(mask)]


def numpy_view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def _split_like(parts: list[np.ndarray], whole: np.ndarray) -> list[np.ndarray]:
    return np.split(whole, np.cumsum([part.shape[-1] for part in parts])[:-1], -1)


@in_place_kernel
def _add(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] += source[i]
