"""An agent's own loop, a few steps at a time."""

from paceline.algorithms.catalogue import ALGORITHMS
from paceline.store.run_folder import RunFolder
from paceline.training import backends
from paceline.training.task import Task
from paceline.training.trainer import Run


def assemble(bench, algorithm, env, **given):
    """The agent, its task and its run. Checkpoints and evaluation are left out, as they are for the peers."""
    kind = ALGORITHMS[algorithm]
    task = bench.enter_context(Task(env, kind.Settings.read({"device": "cpu", "threads": 1, **given})))
    observation_space = task.env.observation_space
    settings = task.settings.resolved(observation_space)
    settings = backends.naming(settings, backends.chosen(settings, observation_space))
    agent = kind(observation_space, task.env.action_space, settings)
    run = Run(bench.closing(RunFolder(bench.folder(), algorithm, env)), agent, None, quiet=True)
    run.save = lambda: None
    return agent, task, run


def stepping_on_policy(agent, task, run):
    """A function that takes the run's `steps` more."""

    def take():
        run.step = 0
        agent.train(task, run)

    return take


def stepping_off_policy(agent, task, run, steps):
    """A function that takes `steps` more steps, with their updates. The warm-up has been done."""
    buffer, warmup = agent.make_buffer(100_000), agent.settings.warmup_steps
    collector, agent.learning_from = task.collector(agent.policy, warmup_steps=warmup), (warmup, 0)
    run.begin(collector, buffer)

    def take(count=steps):
        collector.total_steps = collector.steps_collected + count
        agent._train_in_turn(collector, buffer, run)

    take(warmup)
    return take
