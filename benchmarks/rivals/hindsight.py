"""Stable-Baselines3 with its `HerReplayBuffer`."""

import stable_baselines3

from benchmarks.outcomes import optimizer_steps


def training(bench, algorithm, env, settings, steps):
    model = getattr(stable_baselines3, algorithm.upper())(
        "MultiInputPolicy",
        env(),
        replay_buffer_class=stable_baselines3.HerReplayBuffer,
        learning_rate=settings["lr"],
        gamma=settings["gamma"],
        batch_size=settings["batch_size"],
        learning_starts=settings["warmup_steps"],
        train_freq=settings["rollout_steps"],
        gradient_steps=round(settings["rollout_steps"] * settings["updates_per_step"]),
        policy_kwargs={"net_arch": list(settings["hidden"]), "optimizer_kwargs": {"fused": True}},
        seed=0,
        device="cpu",
    )
    model.learn(settings["warmup_steps"] + steps, log_interval=None)
    optimizer = getattr(model, "critic", model.policy).optimizer
    trained = [x for name, x in model.policy.named_parameters() if "target" not in name]
    parameters = sum(weight.numel() for weight in trained) + (algorithm == "sac")  # its temperature

    def take():
        before = optimizer_steps(optimizer)
        model.learn(steps, reset_num_timesteps=False, log_interval=None)
        return optimizer_steps(optimizer) - before

    bench.peer("SB3", take, lambda updates: {"updates": updates, "parameters": parameters}, 5)
