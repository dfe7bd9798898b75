"""Train what docs/results.md reports. A call that was interrupted carries on where it was."""

import argparse

from benchmarks.learning import (
    beside_rsl_rl,
    defaults,
    dreamer,
    experiments,
    model_free,
    off_policy,
    page,
    race,
    teams,
)

SECTIONS = {
    "model-free": model_free,
    "experiments": experiments,
    "off-policy": off_policy,
    "teams": teams,
    "rsl_rl": beside_rsl_rl,
    "dreamer": dreamer,
    "defaults": defaults,
    "race": race,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    about = f"sections, of {', '.join(SECTIONS)}; or parts of tasks' names, such as sac. By default all"
    parser.add_argument("names", nargs="*", help=about)
    parser.add_argument("--jobs", type=int, help="runs at a time; by default as many as fit")
    arguments = parser.parse_args()
    names = arguments.names or list(SECTIONS)
    for title, section in SECTIONS.items():
        parts = [name for name in names if name not in SECTIONS]
        tasks = [x for x in section.TASKS if title in names or any(part in x.folder.name for part in parts)]
        for task in tasks:
            if not task.is_done:
                task.train(arguments.jobs)
        if tasks:
            section.write_page()
    page.draw_curves([task for section in SECTIONS.values() for task in section.TASKS])


if __name__ == "__main__":
    main()
