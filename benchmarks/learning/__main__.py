"""Train what docs/results.md reports. A call that was interrupted carries on after its last finished run."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.learning import beside_rsl_rl, experiments, off_policy, page, runs, teams
from benchmarks.learning.tasks import DREAMER, MODEL_FREE

SECTIONS = {"experiments": experiments, "teams": teams, "off-policy": off_policy, "rsl_rl": beside_rsl_rl}


def missing(tasks):
    return [(task, seed) for task in tasks for seed in task.seeds if not runs.kept(task, seed).exists()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help="parts of task names, such as sac; experiments; teams; off-policy; or rsl_rl. by default all",
    )
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    runs.KEPT.mkdir(parents=True, exist_ok=True)
    names = arguments.names or [""]
    jobs = [job for job in missing(MODEL_FREE + DREAMER) if any(name in job[0].name for name in names)]
    if any(task.is_offline for task, _ in jobs):
        runs.mixed_dataset()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(runs.run, jobs))
        for name, section in SECTIONS.items():
            if {"", name}.intersection(names):
                list(pool.map(section.run, section.missing()))
                section.write_page()
    page.write_model_free(MODEL_FREE)
    page.write_dreamer(DREAMER)
    if needed := missing(MODEL_FREE + DREAMER):
        print(f"{len(needed)} more runs are needed for all of the tables and curves.")


if __name__ == "__main__":
    main()
