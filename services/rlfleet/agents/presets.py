"""Helpers that build one agent's hyperparameter presets from another's."""

from typing import Any

from rlfleet.core.settings import Preset
from rlfleet.core.spaces import EnvKind
from rlfleet.core.trees import Tree, merge

Presets = dict[Preset, dict[EnvKind, Tree]]

EMPTY_PRESETS: Presets = {
    "fast": {"atari": {}, "image": {}, "vector": {}},
    "paper": {"atari": {}, "image": {}, "vector": {}},
}

# This encoder is small enough to train on a CPU. docs/agents/r2d2.md gives the reasons.
SMALL_ENCODER: Tree = {
    "frame_stack": 2,
    "centre_images": True,
    "max_image_size": 64,
    "convolutions": [[16, 6, 3], [32, 3, 2]],
    "vector_size": 128,
    "features": 128,
    "layer_norm": True,
}

# On Atari, 60-pixel frames and a third convolution show small sprites, and still suit a CPU.
DEEPER_ATARI: Tree = {
    "agent": {"network": {"convolutions": [[16, 6, 3], [32, 3, 2], [64, 3, 2]], "features": 256}},
    "env": {"kwargs": {"frame_size": 60}},
}

# One convolution with a wide kernel sees a board's short lines whole.
BOARD_ENCODER: Tree = {
    "frame_stack": 1,
    "centre_images": False,
    "convolutions": [[64, 4, 1]],
    "vector_size": 128,
    "features": 128,
    "layer_norm": True,
}

# The published networks are meant for a GPU, where full float32 would leave its tensor cores idle.
PAPER_LEARNER: Tree = {"checkpoint_seconds": 300, "precision": "tf32"}


def extend_presets(base: Presets, **changes: dict[str, Any]) -> Presets:
    """Returns `base` with changes laid over it.

    Changes named after a preset, such as `fast`, apply first. Then come those named after a preset
    and a kind of environment, such as `fast_atari`.
    """
    return {
        preset: {
            kind: merge(values, changes.get(preset, {}), changes.get(f"{preset}_{kind}", {}))
            for kind, values in kinds.items()
        }
        for preset, kinds in base.items()
    }
