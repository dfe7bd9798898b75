import functools

import envpool
import gymnasium
import numpy as np
import rlox
from torchrl import envs

from benchmarks import simulators
from benchmarks.outcomes import of_tensordicts
from benchmarks.workloads.envs import STEPS, stepping


def wrapped(make):
    return envs.GymWrapper(make(), categorical_action_encoding=True)


def _roll_out(bench, make, num_envs=1, workers=0, stop=False):
    if workers:
        env = envs.ParallelEnv(num_envs, make, mp_start_method="fork")
    else:
        env = envs.SerialEnv(num_envs, make) if num_envs > 1 else make()
    rollout = functools.partial(bench.closing(env).rollout, STEPS, break_when_any_done=stop)
    bench.peer("TorchRL", rollout, of_tensordicts)


def cheetah(bench, num_envs, workers, limit):
    def make():
        single = envs.DMControlEnv("cheetah", "run")
        return single.append_transform(envs.StepCounter(limit)) if limit else single

    _roll_out(bench, make, num_envs, workers)


def bookkeeping(bench, make):
    _roll_out(bench, lambda: wrapped(make))


def non_tensor(bench, num_envs, workers, stop):
    _roll_out(bench, lambda: wrapped(simulators.talking), num_envs, workers, stop)


def _step_vector_env(bench, name, env, actions, target=None):
    bench.closing(env).reset()
    bench.peer(name, stepping(lambda action: env.step(action)[0], actions), np.shape, target)


def native_cartpole(bench, actions):
    count = actions.shape[1]
    _step_vector_env(
        bench, "Gymnasium", gymnasium.make_vec("CartPole-v1", count, "vector_entry_point"), actions, 3
    )
    pool = envpool.make("CartPole-v1", "gymnasium", num_envs=count, num_threads=1)
    _step_vector_env(bench, "EnvPool", pool, actions)
    (rust := rlox.VecEnv(count, 0)).reset_all()
    bench.peer("rlox", stepping(lambda action: rust.step_all(action)["obs"], actions.tolist()), np.shape)


def workers_on_cartpole(bench, actions):
    env = gymnasium.make_vec("CartPole-v1", 8, "async", {"autoreset_mode": "SameStep"})
    _step_vector_env(bench, "AsyncVectorEnv", env, actions, 3)
