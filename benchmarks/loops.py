"""An agent's own loop, a few steps at a time."""

from paceline.algorithms.catalogue import ALGORITHMS
from paceline.training.run import Run
from paceline.training.run_folder import RunFolder
from paceline.training.task import Task


def assemble(algorithm, env, out, **given):
    """The agent, its task and its run. Checkpoints and evaluation are left out, as they are for the peers."""
    kind = ALGORITHMS[algorithm]
    task = Task(env, kind.Settings.read({"device": "cpu", **given}))
    agent = kind(
        task.env.observation_space, task.env.action_space, task.settings.resolved(task.env.observation_space)
    )
    agent.learning_from = (getattr(agent.settings, "warmup_steps", 0), 0)
    run = Run(RunFolder(out, algorithm, env), agent, None, quiet=True)
    run.save = lambda: None
    return agent, task, run


def stepping_off_policy(agent, task, run, steps):
    """A function that takes `steps` more steps, with their updates. The warm-up has been done."""
    buffer = agent.make_buffer(100_000)
    collector = task.collector(agent.policy, warmup_steps=agent.settings.warmup_steps)

    run.begin(collector, buffer)

    def take(count=steps):
        collector.total_steps = collector.steps_collected + count
        agent._train_in_turn(collector, buffer, run)

    take(agent.settings.warmup_steps)
    return take
