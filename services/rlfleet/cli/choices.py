"""A command's run options as one tree of settings."""

from collections.abc import Sequence
from pathlib import Path

from rlfleet.config.resolve import in_long_form, with_canonical_names
from rlfleet.config.sources import read_assignment, read_file
from rlfleet.core.trees import Tree, merge


def gather_choices(
    *,
    agent: str | None,
    env: str | None,
    config: Path | None,
    assignments: Sequence[str],
    preset: str | None,
    actors: str | None,
    steps: str | None,
    memory: str | None,
    seed: str | None,
) -> Tree:
    """Later wins: the file, then --set, then flags."""
    flags = {
        ("agent", "name"): agent,
        ("env", "name"): env,
        ("run", "preset"): preset,
        ("run", "steps"): steps,
        ("run", "memory"): memory,
        ("run", "seed"): seed,
        ("actor", "count"): actors,
    }
    sources = [
        read_file(config) if config else {},
        *map(read_assignment, assignments),
        *({section: {key: v}} for (section, key), v in flags.items() if v is not None),
    ]
    return with_canonical_names(merge(*map(in_long_form, sources)))
