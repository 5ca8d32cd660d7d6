"""Agent57's presets. docs/agent57.md gives the reasons and the results."""

from rlfleet.agents.ngu import presets as ngu
from rlfleet.agents.presets import extended

PRESETS = extended(
    ngu.PRESETS,
    fast={
        "agent": {
            "network": {"separate_values": True},
            "beta": 0.1,
            "bandit": {"evaluator_window": 40, "evaluator_epsilon": 0.2},
        }
    },
    paper={
        "agent": {
            "network": {"separate_values": True},
            "sequence_length": 160,
            "sequence_stride": 80,
            "importance_exponent": 0,
            "first_discount": 0.9999,
        },
        "run": {"steps": 22_500_000_000},
        "replay": {"min_steps": 500_000},
    },
)
