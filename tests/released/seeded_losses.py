"""Seeded acting and learning in one process, for comparison between releases.

With a released commit first on PYTHONPATH, this writes what that commit gives:

    python tests/released/seeded_losses.py > tests/released/seeded_losses.jsonl
"""

import json

import numpy as np
import torch

from rlfleet.agents.registry import BUILT_IN
from rlfleet.config.resolve import resolve
from rlfleet.learner.building import build_updater
from tests.support.pipeline import Player, every_item, every_segment

IMAGES, MASKED = "tests.support.envs:Noise", "tests.support.envs:Masked"
TEAMS = "tests.support.team_envs:Melee"
LSTM = {"network": {"lstm_size": 16}}
NOISY_IQN = {"distribution": "iqn", "noisy": True}
SMALL_IMPALA = {"encoder": "impala", "impala_channels": [4], "spectral_norm": True}
DISCRETE = [name for name, agent in BUILT_IN.items() if "discrete" in agent.action_kinds]
CONTINUOUS = [name for name in BUILT_IN if name not in DISCRETE]
CONTINUOUS_IMAGES = "rlfleet.testing.envs:ContinuousNoise"
CASES = {
    **{f"{agent} on images": (agent, IMAGES, {}) for agent in DISCRETE},
    **{f"{agent} on vectors": (agent, "CartPole-v1", {}) for agent in DISCRETE},
    **{f"{agent} on images": (agent, CONTINUOUS_IMAGES, {}) for agent in CONTINUOUS},
    **{f"{agent} on vectors": (agent, "Pendulum-v1", {}) for agent in CONTINUOUS},
    **{f"{agent} with a mask": (agent, MASKED, {}) for agent in ("ngu", "ppo", "mpo", "muzero")},
    **{f"{agent} with torques": (agent, "Pendulum-v1", {}) for agent in ("ppo", "vmpo", "mpo")},
    "btr with noisy iqn": (
        "btr",
        IMAGES,
        {"initial_n_step": 5, "anneal_updates": 4, "network": NOISY_IQN | SMALL_IMPALA},
    ),
    "r2d2 with shifts and munchausen": (
        "r2d2",
        IMAGES,
        {"max_shift": "linear 0 to 2", "munchausen": True},
    ),
    "recurrent ppo": ("ppo", "CartPole-v1", LSTM | {"minibatches": 2}),
    "rnd-ppo training on a few steps": ("rnd-ppo", "CartPole-v1", {"predictor_segments": 8}),
    "muzero with puct": ("muzero", "CartPole-v1", {"search": {"kind": "puct"}}),
    "ppo on teams": ("ppo", TEAMS, {"minibatches": 3}),
    "poca on teams": ("poca", TEAMS, {"baselines_per_step": 2}),
    "recurrent poca on teams": ("poca", TEAMS, LSTM | {"minibatches": 2}),
}
# The last update comes after the image statistics are frozen, and copies the target network.
UPDATES = 0, 1, 99


def manifest_of(case):
    agent, env, settings = CASES[case]
    if "epochs" in BUILT_IN[agent].settings_model.model_fields:
        settings = settings | {"epochs": 2}
    sections = {"actor": {"envs": 3}, "replay": {"min_steps": 1}, "run": {"seed": 3}}
    return resolve({"agent": {"name": agent, **settings}, "env": env, **sections}).manifest


def trace(manifest):
    """Before each update, the present weights play. So this covers acting and learning alike."""
    updater, numbers = build_updater(manifest, torch.device("cpu")), {}
    # The release drew MPO's and MuZero's noise as seed 0 does, whatever the run's seed.
    updater.objective.run_seed = 0
    collect = every_segment if manifest.table.is_queue else every_item
    for updates in UPDATES:
        blocks = Player(manifest, updater.objective.modules["network"], seed=updates).play(2)
        batch = collect(manifest, blocks)[-12:]
        batch = batch.with_items(probability=torch.linspace(0.1, 1, len(batch)))
        found = {"first_priority": np.mean([p for b in blocks for p in b.items.priority] or 0)}
        for name in ("action", *manifest.table.extras):
            if (column := (batch.steps | batch.items).get(name)) is not None:
                found[f"stored_{name}"] = column.float().abs().mean().item()
        updater.objective.progress = updates / 200
        found |= updater.update(batch, updates).statistics
        numbers |= {f"{updates}/{name}": float(f"{value:.6g}") for name, value in found.items()}
    return numbers


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in CASES:
        stored = manifest_of(name)
        manifest = stored.model_dump(mode="json")
        print(json.dumps({"case": name, "manifest": manifest, "numbers": trace(stored)}))
