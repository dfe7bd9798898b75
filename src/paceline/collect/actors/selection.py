"""Chooses the actor for a policy."""

import numpy as np

from paceline.collect.actors.colored_noise import ColoredActor
from paceline.collect.actors.cpu_actor import build_cpu_actor
from paceline.collect.actors.memory import RecurrentState
from paceline.collect.actors.protocol import Actor
from paceline.collect.actors.recurrent_actor import build_recurrent_actor
from paceline.collect.actors.scripted_actor import Lineup
from paceline.collect.actors.team_actor import build_team_actor, require_same_agent_order
from paceline.collect.actors.torch_actor import TorchActor
from paceline.collect.placement import Placement
from paceline.envs import BatchedEnv
from paceline.envs.teams.acting import random_actor
from paceline.nn.heads import find_gaussian_head
from paceline.nn.protocols import Policy
from paceline.specs import tree
from paceline.specs.tree import Tree


def build_actor(
    policy: Policy | None,
    env: BatchedEnv,
    rng: np.random.Generator,
    memory: RecurrentState | None,
    placement: Placement,
    recurrent_kernels: bool,
    may_trace: bool,
) -> Actor:
    """Returns the fastest actor that can run `policy`. Each builder returns None if its actor cannot."""
    if policy is None:
        return random_actor(env, rng)
    if isinstance(policy, Lineup):
        options = memory, placement, recurrent_kernels, may_trace
        return policy.actors_for(env, rng).build(lambda trained: build_actor(trained, env, rng, *options))
    require_same_agent_order(policy, env.observation_space)
    obs, is_on_host = env.out.obs, env.device is None
    if is_on_host and (plain := build_cpu_actor(policy, obs, rng)):
        return plain
    if is_on_host and (team := build_team_actor(policy, obs, rng)):
        return team
    if is_on_host and recurrent_kernels and (recurrent := build_recurrent_actor(policy, obs, rng, memory)):
        return recurrent
    if is_on_host and may_trace and _reads_host_arrays(policy, obs, placement):
        from paceline.collect.actors.tape_actor import TapeActor  # Short jobs start sooner without the tape.

        actor: Actor = TapeActor(policy, env, memory, placement)
    else:
        actor = TorchActor(policy, env, memory, placement)
    head = find_gaussian_head(policy)
    return ColoredActor(actor, head, env.num_envs) if head and head.noise_color is not None else actor


def _reads_host_arrays(policy: Policy, obs: Tree, placement: Placement) -> bool:
    """Returns whether the policy takes the env's observations as they are, and all of those are numbers."""
    is_converted = placement.transfer_device(policy, None) or placement.policy_dtype
    return not is_converted and not any(leaf.dtype.hasobject for leaf in tree.leaves(obs))
