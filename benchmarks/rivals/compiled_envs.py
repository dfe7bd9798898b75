"""Rejax, whose whole run is one XLA program, on gymnax's rewrite of the env. It logs and saves nothing."""

import time

import jax
import rejax


def beside_rejax(bench, job, start_ups):
    started, settings = time.perf_counter(), job.settings
    algorithm = rejax.PPO.create(
        env=job.env,
        agent_kwargs={"hidden_layer_sizes": settings["hidden"], "activation": settings["activation"]},
        total_timesteps=settings["steps"],
        eval_freq=settings["steps"],
        skip_initial_evaluation=True,
        num_envs=settings["num_envs"],
        num_steps=settings["rollout_steps"],
        num_epochs=settings["epochs"],
        num_minibatches=job.rollout // settings["batch_size"],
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

    def outcome(result):
        steps, updates, parameters = result
        counts = {
            "steps": int(steps),
            "updates": int(updates),
            "rows": int(updates) * algorithm.minibatch_size,
        }
        return counts | {"parameters": sum(leaf.size for leaf in jax.tree.leaves(parameters))}

    key = jax.random.PRNGKey(0)
    compiled = jax.jit(train).lower(key).compile()
    start_ups["Rejax"] = time.perf_counter() - started
    bench.peer("Rejax", lambda: jax.block_until_ready(compiled(key)), outcome, job.targets["Rejax"])
