"""Rejax, whose whole run is one XLA program, on gymnax's rewrite of the env. It logs and saves nothing.

It gets a process with one core. With two, XLA spreads the program whatever its flags say, and is slower.
"""

import time

from benchmarks.on_cores import OnCores, two_cores


def beside_rejax(bench, job, start_ups):
    started = time.perf_counter()
    process = bench.closing(OnCores(two_cores()[:1], rejax_runs, job.env, job.settings))
    process.wait_until_ready()
    start_ups["Rejax"] = time.perf_counter() - started
    bench.peer("Rejax", process, lambda _: process.outcomes[-1], job.targets["Rejax"])


def rejax_runs(pause, env, settings):
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env=env,
        agent_kwargs={"hidden_layer_sizes": settings["hidden"], "activation": settings["activation"]},
        total_timesteps=settings["steps"],
        eval_freq=settings["steps"],
        skip_initial_evaluation=True,
        num_envs=settings["num_envs"],
        num_steps=settings["rollout_steps"],
        num_epochs=settings["epochs"],
        num_minibatches=settings["num_envs"] * settings["rollout_steps"] // settings["batch_size"],
        learning_rate=settings["lr"],
        gamma=settings["gamma"],
        gae_lambda=settings["lam"],
        clip_eps=settings["clip"],
        ent_coef=settings["entropy_coef"],
        vf_coef=settings["value_coef"],
        max_grad_norm=settings["max_grad_norm"],
    ).replace(eval_callback=lambda *_: ())

    def train(key):
        state, _ = algorithm.train(key)
        return state.global_step, state.actor_ts.step, [state.actor_ts.params, state.critic_ts.params]

    key = jax.random.PRNGKey(0)
    compiled = jax.jit(train).lower(key).compile()
    pause()
    while True:
        steps, updates, parameters = jax.block_until_ready(compiled(key))
        done = {"steps": int(steps), "updates": int(updates), "rows": int(updates) * algorithm.minibatch_size}
        pause(done | {"parameters": sum(leaf.size for leaf in jax.tree.leaves(parameters))})
