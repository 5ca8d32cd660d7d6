"""Write the manual's tables of settings and results, or check that they are current."""

import argparse
import csv
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from rlfleet.agents.registry import BUILT_IN
from rlfleet.config.aliases import NO_EQUIVALENT, STANDARD_NAMES, standard_names
from rlfleet.config.resolve import resolve
from rlfleet.config.validation import dotted_keys
from rlfleet.core.settings import Settings
from rlfleet.core.trees import flatten
from rlfleet.core.units import format_count
from rlfleet.envs.atari_protocol import AtariProtocol
from rlfleet.reporting import aggregates
from rlfleet.reporting.formats import as_markdown, format_score, markdown_table
from rlfleet.reporting.grouping import grouped
from rlfleet.reporting.published import find_published
from rlfleet.reporting.report import build_report
from rlfleet.reporting.scores import RunScore, read_data_file

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks/results.csv"
ATARI_SCORES = ROOT / "benchmarks/atari_scores.csv"
BTR_ABLATION = ROOT / "benchmarks/btr_ablation.csv"
START, END = "<!-- `make docs` writes from here. -->\n", "\n<!-- `make docs` writes to here. -->\n"
PRESET_COLUMNS = {
    "`fast`, Atari": ("pong", "fast"),
    "`fast`, vectors": ("CartPole-v1", "fast"),
    "`paper`, Atari": ("pong", "paper"),
}
CONTINUOUS_PRESET_COLUMNS = {
    "`fast`, images": ("rlfleet.testing.envs:ContinuousNoise", "fast"),
    "`fast`, vectors": ("Pendulum-v1", "fast"),
    "`paper`, vectors": ("Pendulum-v1", "paper"),
}


def section(heading: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return f"\n{heading}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def in_code_font(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def descriptions(model: type[BaseModel], prefix: str) -> Iterator[tuple[str, str]]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from descriptions(field.annotation, f"{prefix}{name}.")
        elif field.description and name not in ("agent", "name", "kwargs"):
            yield prefix + name, " ".join(field.description.split())


def settings_table(title: str, agent: str, model: type[BaseModel], prefix: str) -> str:
    is_discrete = "discrete" in BUILT_IN[agent].action_kinds
    columns = PRESET_COLUMNS if is_discrete else CONTINUOUS_PRESET_COLUMNS
    presets = [
        resolve({"agent": agent, "env": env, "run": {"preset": preset}}).manifest.settings
        for env, preset in columns.values()
    ]
    values = [flatten(settings.model_dump(mode="json")) for settings in presets]
    rows = []
    for key, meaning in descriptions(model, prefix):
        if key.startswith("agent.self_play.") and not BUILT_IN[agent].plays_teams:
            continue
        cells = [json.dumps(flat[key]).strip('"') if key in flat else "" for flat in values]
        rows.append([f"`{key}`", *cells, meaning])
    return section(f"## {title}", ["Setting", *columns, "Meaning"], rows)


def settings_tables() -> Iterator[str]:
    yield settings_table("Every run (with R2D2's values)", "r2d2", Settings, "")
    yield settings_table("Atari games", "r2d2", AtariProtocol, "env.kwargs.")
    for name, agent in BUILT_IN.items():
        yield settings_table(name, name, agent.settings_model, "agent.")


def alias_tables() -> Iterator[str]:
    applicable = {
        name: standard_names({*dotted_keys(Settings), *dotted_keys(agent.settings_model, "agent.")})
        for name, agent in BUILT_IN.items()
    }
    rows: dict[bool, list[list[str]]] = {True: [], False: []}
    for row in STANDARD_NAMES:
        agents = [agent for agent, by_name in applicable.items() if row in by_name.values()]
        users = "All" if len(agents) == len(BUILT_IN) else ", ".join(agents)
        note = f"{row.reason} {row.note}".strip()
        rows[row.is_alias].append([in_code_font(row.names), f"`{row.setting}`", users, note])
    columns = ["Elsewhere", "In rlfleet", "Agents", "Note"]
    yield section("### Names that are accepted as aliases", columns, rows[True])
    yield section("### Names whose values you must convert", columns, rows[False])
    answers = ([in_code_font(names), answer] for names, answer in NO_EQUIVALENT.items())
    yield section("### Names that have no setting", ["Elsewhere", "Why"], answers)


def result_row(runs: Sequence[RunScore], stopped_early: str, machine: str) -> dict[str, str]:
    scores = [run.score for run in runs]
    value, low, high = map(format_score, aggregates.estimate(aggregates.mean, [np.array(scores)]))
    costs = [run.cpu_seconds / 60 for run in runs if run.cpu_seconds]
    steps = [format_count(run.steps or 0) for run in runs]
    shown_steps = ", ".join(steps) if len(set(steps)) > 1 else steps[0]
    return {
        "Agent": f"`{runs[0].agent}`",
        "Environment": f"`{runs[0].environment}`",
        "Settings": in_code_font(f"{key}={text}" for key, text in runs[0].settings.items()),
        "Seeds": ", ".join(str(run.seed) for run in runs),
        "Steps": f"{shown_steps} †" if stopped_early else shown_steps,
        "Scores": ", ".join(f"{score:g}" for score in scores),
        "Mean [95% interval]": f"{value} [{low}, {high}]" if len(runs) > 1 else "",
        "CPU-minutes": f"{fmean(costs):.1f} on {machine}" if costs else "",
    }


def results_table() -> Iterator[str]:
    with RESULTS.open(newline="", encoding="utf-8") as file:
        shared = "agent", "environment", "settings", "stopped_early", "machine"
        keys = [tuple(row[column] for column in shared) for row in csv.DictReader(file)]
    groups = grouped(keys, read_data_file(RESULTS))
    rows = [result_row(runs, *key[-2:]) for key, runs in groups.items()]
    yield f"\n{markdown_table(rows)}"


def atari_tables() -> Iterator[str]:
    report = build_report(read_data_file(ATARI_SCORES), find_published(["all"]))
    yield f"\n{as_markdown(report)}"


def ablation_table() -> Iterator[str]:
    rows = []
    for group in build_report(read_data_file(BTR_ABLATION)).groups:
        settings = group.runs[0].settings.items()
        changes = in_code_font(f"{k}={text}" for k, text in settings if k.startswith("agent."))
        means = {game: format_score(fmean(scores)) for game, scores in group.scores.items()}
        rows.append({"Settings": changes} | means)
    yield f"\n{markdown_table(rows)}"


PAGES = {
    "docs/agents/btr.md": ablation_table,
    "docs/agents/atari.md": atari_tables,
    "docs/agents/results.md": results_table,
    "docs/reference/settings.md": settings_tables,
    "docs/getting-started/other-libraries.md": alias_tables,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and change nothing")
    only_check = parser.parse_args().check
    for page, tables in PAGES.items():
        old = (ROOT / page).read_text(encoding="utf-8")
        new = old.partition(START)[0] + START + "".join(tables()) + END + old.partition(END)[2]
        if not only_check:
            (ROOT / page).write_text(new, encoding="utf-8")
        elif new != old:
            sys.exit(f"The tables in {page} are out of date. Run: make docs")


if __name__ == "__main__":
    main()
