"""An algorithm's learner by itself, built as a run would build it. Its updates are eager unless told."""

import torch

from paceline.algorithms.catalogue import ALGORITHMS
from paceline.training import Job
from paceline.training.task import Task


def learner_and_job(name, source, **given):
    algorithm = ALGORITHMS[name]
    with Task(source, algorithm.settings.read({"device": "cpu", **given})) as task:
        task.settings = task.settings.resolved(task.env.observation_space)
        job = Job.of(task)
    torch.manual_seed(0)
    return algorithm.build_learner(job.settings, job), job
