"""R2D2's presets. docs/r2d2.md gives the reasons and the results."""

from typing import Any

from rlfleet.core.settings import Preset
from rlfleet.core.spaces import EnvKind

_PAPER: dict[str, Any] = {
    "run": {"steps": 2_500_000_000},
    "actor": {"envs": 16, "weights_period": 400},
    "replay": {"min_steps": 200_000, "max_steps": 4_000_000},
    "learner": {"checkpoint_seconds": 300},
}

_FAST_NETWORK: dict[str, Any] = {
    "frame_stack": 2,
    "centre_images": True,
    "max_image_size": 64,
    "convolutions": [[16, 6, 3], [32, 3, 2]],
    "vector_size": 128,
    "features": 128,
    "layer_norm": True,
    "lstm_size": 128,
    "head_size": 128,
    "skip_connection": True,
}

_FAST_AGENT: dict[str, Any] = {
    "network": _FAST_NETWORK,
    "burn_in": 1,
    "sequence_length": 8,
    "sequence_stride": 4,
    "batch_size": 16,
    "replay_ratio": 4,
    "discount": 0.99,
    "target_period": 50,
    "importance_exponent": 0.3,
    "epsilon_spread": 5,
    "mean_over_time": True,
    "learning_rate": 5e-4,
    "adam_epsilon": 1e-6,
    "evaluation_epsilon": 0.0,
    "publish_period": 16,
}

_FAST_IMAGE: dict[str, Any] = {
    "agent": _FAST_AGENT,
    "run": {"steps": 1_000_000},
    "actor": {"envs": 16},
    "replay": {"min_steps": 5_000, "max_steps": 200_000},
}

_FAST_ATARI: dict[str, Any] = _FAST_IMAGE | {
    "agent": _FAST_AGENT | {"evaluation_epsilon": 0.001, "discount": 0.97, "clip_rewards": True},
    "env": {"kwargs": {"frame_size": 42, "terminal_on_life_loss": True}},
    "run": {"steps": 10_000_000},
    "actor": {"envs": 32},
    "learner": {"precision": "auto"},
}

_FAST_VECTOR: dict[str, Any] = _FAST_IMAGE | {
    "run": {"steps": 200_000},
    "replay": {"min_steps": 2_000, "max_steps": 200_000},
}

PRESETS: dict[Preset, dict[EnvKind, dict[str, Any]]] = {
    "fast": {"atari": _FAST_ATARI, "image": _FAST_IMAGE, "vector": _FAST_VECTOR},
    "paper": {
        "atari": _PAPER | {"env": {"kwargs": {"full_action_space": True}}},
        "image": _PAPER,
        "vector": _PAPER,
    },
}
