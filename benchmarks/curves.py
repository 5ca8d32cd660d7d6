"""Draws the learning curves of run folders, one panel for each environment.

python -m benchmarks.curves docs/images/curves.png runs/*
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from rlfleet.core.run_folder import RunFolder


def main(image: str, *run_dirs: str) -> None:
    by_env = defaultdict(list)
    for folder in (RunFolder(Path(run_dir)) for run_dir in run_dirs):
        settings = folder.require_manifest().settings
        lines = [json.loads(line) for line in folder.metrics.read_text().splitlines()]
        by_env[settings.env.name].append((settings.run.seed, lines))

    figure = Figure(figsize=(4 * len(by_env), 3), layout="constrained")
    panels = figure.subplots(1, len(by_env), squeeze=False)[0]
    for panel, (env, runs) in zip(panels, by_env.items(), strict=True):
        for seed, lines in sorted(runs, key=lambda run: run[0]):
            scored = [line for line in lines if line["mean_return"] is not None]
            minutes = [line["seconds"] / 60 for line in scored]
            panel.plot(minutes, [line["mean_return"] for line in scored], label=f"seed {seed}")
        panel.set(title=env, xlabel="minutes of training", ylabel="mean return while training")
        panel.grid(alpha=0.3)
        panel.legend()
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
