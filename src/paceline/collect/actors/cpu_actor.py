"""Runs a small built-in policy in compiled kernels, since torch's dispatch costs more than its arithmetic.

The kernels read NumPy views of the policy's own parameters, so there is no copy to go stale.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from paceline.collect.actors.protocol import BoundActor
from paceline.collect.actors.samplers import EMPTY, CompositeSampler, HeadSampler, numpy_view
from paceline.collect.row_copies import RowCopies
from paceline.envs import BatchedEnv
from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel, Call
from paceline.jit.copies import copying
from paceline.nn.encoder import ObservationEncoder
from paceline.nn.heads import CategoricalHead, CompositeHead, EpsilonGreedyHead, GaussianHead, SquashedHead
from paceline.nn.networks import ACTIVATIONS
from paceline.nn.policy import DeterministicPolicy, StochasticPolicy
from paceline.specs import spaces, tree
from paceline.specs.tree import Tree
from paceline.tape.kernels import acting

# Above this many multiply-adds per step, torch's faster matrix products make up for its overhead.
_MAX_WORK = 1_500_000
_HEADS = (CategoricalHead, EpsilonGreedyHead, GaussianHead, SquashedHead, CompositeHead)
# A layer's repr is part of the key, since it shows any constant that is not the default.
_ACTIVATIONS = {(kind, repr(kind())): getattr(acting, name.upper()) for name, kind in ACTIVATIONS.items()}


def build_cpu_actor(policy: object, obs: Tree, rng: Generator, busy: float = 1.0) -> "CpuActor | None":
    """Returns an actor that reads the NumPy arrays `obs` at each step, or None if `policy` needs torch.

    `busy` is the fraction of the rows that act at a step.
    """
    if type(policy) is DeterministicPolicy and type(policy.policy) is StochasticPolicy:
        return build_mlp_actor(policy, policy.policy, obs, rng, busy)
    return build_mlp_actor(policy, policy, obs, rng, busy) if type(policy) is StochasticPolicy else None


def build_mlp_actor(
    policy: nn.Module, core: StochasticPolicy, obs: Tree, rng: Generator, busy: float = 1.0, extra: int = 0
) -> "CpuActor | None":
    """Returns an actor if the kernels support the encoder, MLP and head of `core`, and beat torch on them.

    `policy` is `core` or its deterministic form. `extra` counts the weights outside the MLP.
    """
    if core.encoder.images or core.encoder.network is not None or len(core.actor) != 2:
        return None
    if any(type(head) not in _HEADS for head in (core.head, *core.head.children())):
        return None
    linear, norms, activations = _split_layers(core.actor[0])
    if not _is_mlp(linear, norms, activations):
        return None
    if any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in policy.modules()):
        return None
    tensors = _weights_and_biases(linear + norms)
    if not are_cpu_float32(tensors):
        return None
    leaves = dict(tree.items(obs))
    if any(p not in leaves or leaves[p].shape[1:] != leaf.shape for p, leaf in core.encoder.leaves.items()):
        return None  # The torch actor reports the mismatch.
    rows = len(next(iter(leaves.values())))
    has_float16 = any(part.dtype == np.float16 for part in tree.leaves(spaces.unpack(core.action_space)))
    if busy * rows * (extra + sum(tensor.numel() for tensor in tensors)) > _MAX_WORK or has_float16:
        return None
    return CpuActor(core, obs, rng if core is policy else None, list(policy.modules()))


def are_cpu_float32(tensors: Iterable[Tensor | None]) -> bool:
    return all(x is not None and x.is_cpu and x.dtype == torch.float32 and x.is_contiguous() for x in tensors)


class CpuActor:
    """Computes what the policy's `forward` would in two kernels: `acting.mlp(*network)`, then the sampler."""

    def __init__(
        self, policy: StochasticPolicy, obs: Tree, rng: Generator | None, modules: list[nn.Module]
    ) -> None:
        self._dicts = [own for m in modules for own in (vars(m), m._forward_hooks, m._forward_pre_hooks)]
        self._children = [m._modules.values() for m in modules if m._modules]
        self._tensors = [own.values() for m in modules for own in (m._parameters, m._buffers) if own]
        self._built_for = self._structure()
        encoder, head, rows = policy.encoder, policy.head, len(tree.leaves(obs)[0])
        linear, norms, activations = _split_layers(policy.actor[0])
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []
        self._one_hots: list[tuple[np.ndarray, ...]] = []
        indices = _indices_in(obs, encoder) if type(policy) is StochasticPolicy else None
        features = self._plan_features(encoder, obs, rows) if indices is None else indices
        outputs = np.zeros((rows, head.size), np.float32)
        statistics = (EMPTY, EMPTY, 0.0)
        if normalizer := encoder.normalizer:
            statistics = (numpy_view(normalizer.mean), numpy_view(normalizer.var), float(normalizer.clip))
        arrays = tuple(map(numpy_view, _weights_and_biases(linear)))
        scales = tuple(map(numpy_view, _weights_and_biases(norms))) or None
        activation = _activation_code(activations[0]) if activations else acting.RELU
        layers = (arrays[::2], arrays[1::2], scales, activation)
        self.network: tuple[Any, ...] = (features, *statistics, *layers, outputs)

        self._is_nested = isinstance(head, CompositeHead)
        self.sampler: HeadSampler | CompositeSampler
        if isinstance(head, CompositeHead):
            self.sampler = CompositeSampler(head, outputs, rng)
        else:
            self.sampler = HeadSampler(head, policy.action_space, outputs, rng)
        if policy.masked:
            for target, sources in self.sampler.mask_targets(obs[spaces.ACTION_MASK]):
                self._plan_copies(target, sources)

    def is_current(self) -> bool:
        """Returns False once a layer, a hook or a tensor's memory has been added or replaced."""
        return self._structure() == self._built_for

    def begin(self, steps: int) -> None:
        self.columns = self.sampler.allocate(steps)
        self._action = self.columns["action"]
        self.sampler.draw_noise()

    def begin_again(self) -> bool:
        self.sampler.draw_noise()
        return True

    def act(self, t: int, rows: np.ndarray | None = None) -> Tree:
        """Acts in all rows, or in those of the mask `rows`. The others then get arbitrary legal actions."""
        if self._copies or self._one_hots:
            self.read_observations()
        return self.choose_actions(t, rows)

    def bind(self, t: np.ndarray, env: BatchedEnv) -> BoundActor:
        return self.bind_around(t, [])[0]

    def bind_around(self, t: np.ndarray, middle: list[Call]) -> tuple[BoundActor, np.ndarray]:
        """Binds `act`, with these calls before the network's. It also returns the array of raw actions.

        The kernels work on columns of one step, to and from which the rollout's rows are copied.
        """
        sampler = self.sampler.twin()
        row = tree.map_leaves(lambda column: column[0], sampler.allocate(1))
        noises = RowCopies(t, [noise[0] for noise in sampler.noises], reads=True)
        results = RowCopies(t, tree.leaves(row))

        def begin() -> None:
            noises.point_at(self.sampler.noises)
            results.point_at(tree.leaves(self.columns))

        calls = [copying(*pair) for pair in self._copies]
        calls += [BoundKernel(_one_hot, *arrays) for arrays in self._one_hots]
        calls += [*middle, self._run_network, *noises.calls, *sampler.bind(), *results.calls]
        return BoundActor(calls, row["action"], begin), sampler.raw[0]

    def read_observations(self) -> None:
        """Copies the observations into the features and the action mask."""
        for target, source in self._copies:
            target[...] = source
        for target, source, entry, value in self._one_hots:
            target[...] = source[:, entry] == value

    def choose_actions(self, t: int, rows: np.ndarray | None = None) -> Tree:
        if rows is None:
            self._run_network()
        else:
            features, *layers, outputs = self.network
            acting.mlp(features[rows], *layers, chosen := outputs[rows])
            outputs[rows] = chosen
        self.sampler.sample(t)
        return tree.map_leaves(lambda part: part[t], self._action) if self._is_nested else self._action[t]

    @functools.cached_property
    def _run_network(self) -> BoundKernel:
        return BoundKernel(acting.mlp, *self.network)

    def _structure(self) -> list[object]:
        addresses = [x.data_ptr() for x in itertools.chain(*self._tensors) if x is not None]
        return [*map(len, self._dicts), *itertools.chain(*self._children), *addresses]

    def _plan_features(self, encoder: ObservationEncoder, obs: Tree, rows: int) -> np.ndarray:
        """Returns the array that the network reads, and plans the copies that fill it."""
        dense = [tree.get(obs, path) for path in (*encoder.boxes, *encoder.bits)]
        is_one_array = len(encoder.leaves) == len(dense) == 1
        if is_one_array and dense[0].dtype == np.float32 and dense[0].flags.c_contiguous:
            return dense[0].reshape(rows, -1)
        features = np.empty((rows, encoder.size), np.float32)
        start = self._plan_copies(features, dense)
        for path, one_hot in zip(encoder.discrete, encoder.one_hots, strict=True):
            entry, value = numpy_view(one_hot.get_buffer("entry")), numpy_view(one_hot.get_buffer("value"))
            source = tree.get(obs, path).reshape(rows, -1, copy=False)
            self._one_hots.append((features[:, start : start + len(entry)], source, entry, value))
            start += len(entry)
        return features

    def _plan_copies(self, target: np.ndarray, sources: list[np.ndarray]) -> int:
        """Plans to copy `sources` side by side into `target`, and returns their total width."""
        start = 0
        for source in sources:
            width = math.prod(source.shape[1:])
            self._copies.append((target[:, start : start + width].reshape(source.shape, copy=False), source))
            start += width
        return start


@in_place_kernel
def _one_hot(target: np.ndarray, source: np.ndarray, entry: np.ndarray, value: np.ndarray) -> None:
    for row, i in np.ndindex(target.shape):
        target[row, i] = source[row, entry[i]] == value[i]


def _indices_in(obs: Tree, encoder: ObservationEncoder) -> np.ndarray | None:
    """Returns the observations if they are all that the encoder reads, and each is its one-hot's index."""
    if not len(encoder.leaves) == len(encoder.discrete) == 1:
        return None
    source, values = tree.get(obs, encoder.discrete[0]), encoder.one_hots[0].get_buffer("value")
    is_index = source.ndim == 1 and source.dtype == np.int64 and values.tolist() == [*range(encoder.size)]
    return source if is_index else None


def _split_layers(network: nn.Module) -> tuple[list[nn.Module], list[nn.Module], list[nn.Module]]:
    """Returns the layers in the places of an MLP's linear layers, its LayerNorms and its activations."""
    layers = list(network) if isinstance(network, nn.Sequential) else []
    if len(layers) > 1 and type(layers[1]) is nn.LayerNorm:
        return layers[::3], layers[1::3], layers[2::3]
    return layers[::2], [], layers[1::2]


def _weights_and_biases(layers: Sequence[nn.Module]) -> list[Tensor]:
    return [getattr(layer, name) for layer in layers for name in ("weight", "bias")]


def _activation_code(activation: nn.Module) -> int | None:
    return _ACTIVATIONS.get((type(activation), repr(activation).replace("inplace=True", "")))


def _is_mlp(linear: list[nn.Module], norms: list[nn.Module], activations: list[nn.Module]) -> bool:
    return (
        {type(layer) for layer in linear} == {nn.Linear}
        and len(codes := set(map(_activation_code, activations))) <= 1
        and None not in codes
        and len(activations) == len(linear) - 1
        and len(norms) in (0, len(activations))
        and all(type(x) is nn.LayerNorm and x.eps == acting.LAYER_NORM_EPSILON for x in norms)
        and all(x.normalized_shape == (y.out_features,) for x, y in zip(norms, linear, strict=False))
    )
