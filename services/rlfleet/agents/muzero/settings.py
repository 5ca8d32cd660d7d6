"""MuZero's hyperparameters and presets."""

from typing import Annotated, Literal

from pydantic import Field

from rlfleet.agents.presets import (
    BOARD_ENCODER,
    DEEPER_ATARI,
    EMPTY_PRESETS,
    PAPER_LEARNER,
    SMALL_ENCODER,
    extend_presets,
)
from rlfleet.agents.settings import (
    BatchSize,
    Discount,
    EvaluationEpsilon,
    MaxGradientNorm,
    NStep,
    PrioritizedSettings,
    PublishPeriod,
    ReplayRatio,
)
from rlfleet.core.schedules import Scheduled
from rlfleet.core.settings import (
    NonNegativeNumber,
    PositiveCount,
    PositiveNumber,
    Preset,
    Section,
    Share,
)
from rlfleet.core.trees import Tree, merge
from rlfleet.core.units import Count
from rlfleet.nets.settings import EncoderSettings


class MuZeroNetworkSettings(EncoderSettings):
    """The shape of the learned model."""

    planes: Annotated[Count, Field(ge=0)] = 256
    """With an image, the latent state is this many planes (channels) of at most 6 by 6, and
    residual blocks replace the encoder. It is a vector with zero, without an image, or if `encoder`
    or `hidden_sizes` is changed."""
    blocks: PositiveCount = 16
    """For a latent state of planes, the representation and the dynamics each have this many
    residual blocks."""
    state_size: Annotated[Count, Field(ge=2)] = 128
    """A latent state that is a vector has this length."""
    head_size: PositiveCount = 256
    """The head for reward, value and policy has this many hidden units."""
    support: Annotated[Count, Field(ge=1, le=10_000)] = 300
    """The categorical support has this many bins on each side of zero (`support_size`). 10, 20, 50
    and 300 hold rewards and values up to 117, 422, 2,364 and 58,705 times `support_unit`."""
    support_unit: PositiveNumber = 1
    """The support counts rewards and values in this unit, which scales its range too. Values of a
    unit or less all fall between two bins, and are learned slowly."""
    projection_size: Annotated[Count, Field(ge=0)] = 0
    """The projection in EfficientZero's consistency loss has this width. Zero leaves that loss
    out."""


class SearchSettings(Section):
    """The hyperparameters of Monte Carlo tree search (MCTS)."""

    kind: Literal["gumbel", "puct"] = "puct"
    """`gumbel` MCTS needs few simulations. `puct` is the original, and needs 25 or more."""
    simulations: Annotated[Count, Field(ge=1, le=10_000)] = 50
    """MCTS runs this many simulations for each move (`num_simulations`)."""
    min_value_range: PositiveNumber = 0.01
    """A node's Q-values are normalized by their range, or by this if the range is smaller
    (`value_delta_max`)."""
    candidates: PositiveCount = 16
    """Gumbel search tries at most this many actions at the root (`max_num_considered_actions`).
    Half the simulations or fewer is best."""
    value_scale: PositiveNumber = 0.1
    """In Gumbel search, the best action's logit gains about 50 times this over the worst one's
    (`c_scale`)."""
    noise_share: Scheduled[Share] = 0.25
    """In PUCT search, this is the fraction of Dirichlet noise in the root's prior
    (`dirichlet_fraction`, `root_exploration_fraction`). It may be a schedule."""
    noise_concentration: PositiveNumber = 0.25
    """In PUCT search, this is the concentration of the Dirichlet noise (`dirichlet_alpha`). The
    smaller it is, the fewer actions the noise favors."""


class MuZeroSettings(PrioritizedSettings):
    """MuZero's hyperparameters."""

    network: MuZeroNetworkSettings = MuZeroNetworkSettings()
    search: SearchSettings = SearchSettings()

    batch_size: BatchSize = 1024
    replay_ratio: ReplayRatio = 0.2
    unroll_steps: Annotated[Count, Field(ge=1, le=100)] = 5
    """The model is unrolled along this many real actions in training (`num_unroll_steps`)."""
    n_step: NStep = 10
    discount: Discount = 0.997
    value_weight: PositiveNumber = 0.25
    """The value loss is multiplied by this, and the reward and policy losses by 1."""
    consistency_weight: NonNegativeNumber = 2
    """The consistency loss is multiplied by this, and needs `network.projection_size`."""

    reanalyse_values: bool = False
    """Value targets bootstrap from the target network (Reanalyze), not from the value that the
    actor's search found."""
    reanalyse_share: Share = 0
    """This fraction of each batch gets new policy targets from MCTS with the target network
    (`reanalyze_ratio`)."""

    learning_rate: Scheduled[NonNegativeNumber] = 1e-4
    """AdamW's learning rate starts here (`lr`). It may be a schedule."""
    final_learning_rate_share: Annotated[Share, Field(gt=0)] = 0.1
    """A learning rate that is a plain number decays exponentially to this fraction of itself at
    `run.steps`."""
    weight_decay: NonNegativeNumber = 1e-4
    """This is AdamW's decoupled weight decay."""
    max_gradient_norm: MaxGradientNorm = 5
    importance_exponent: Share = 0.4
    """The exponent of the importance-sampling weights starts here (PER's `beta`). It rises to 1 at
    `run.steps`."""

    epsilon: Scheduled[Share] = 0
    """Training takes a random action in place of the search's with this probability. It may be a
    schedule."""
    max_random_repeat: Annotated[Count, Field(ge=1, le=10_000)] = 1
    """In training, a random action is played up to this many times in a row, as in ez-greedy, and
    `epsilon` is the chance that such a run begins. At 100, a run has 3.2 steps on average."""
    evaluation_epsilon: EvaluationEpsilon = 0
    publish_period: PublishPeriod = 100


_ATARI = {"agent": {"evaluation_epsilon": 0.001}}
# The paper sets alpha = beta = 1 (Appendix G). The defaults are EfficientZero's.
_PAPER_PRIORITIES = {"agent": {"priority_exponent": 1, "importance_exponent": 1}}

PRESETS = extend_presets(
    EMPTY_PRESETS,
    fast={
        "agent": {
            "network": SMALL_ENCODER
            | {"planes": 0, "head_size": 128, "support": 50, "projection_size": 64},
            "search": {"kind": "gumbel", "simulations": 8, "candidates": 4, "value_scale": 0.05},
            "batch_size": 64,
            "replay_ratio": 2,
            "n_step": 5,
            "discount": 0.99,
            "value_weight": 1,
            "consistency_weight": 1,
            "reanalyse_values": True,
            "reanalyse_share": 0.25,
            "target_period": 25,
            "learning_rate": 1e-3,
            "priority_exponent": 0.3,
            "epsilon": 0.05,
            "publish_period": 16,
        },
        "run": {"steps": 1_000_000},
        "replay": {"min_steps": 2_000, "max_steps": 100_000},
    },
    fast_atari=merge(
        _ATARI,
        DEEPER_ATARI,
        {
            "agent": {
                "network": {
                    "state_size": 256,
                    "head_size": 256,
                    "support": 20,
                    "support_unit": 0.1,
                },
                "unroll_steps": 3,
                "discount": 0.98,
                "value_weight": 2,
                "clip_rewards": True,
                "epsilon": "linear 0.15 to 0.01 over 200k",
                "max_random_repeat": 100,
            },
            "env": {"kwargs": {"terminal_on_life_loss": True}},
            "run": {"steps": 10_000_000},
            "actor": {"envs": 32},
            "replay": {"min_steps": 5_000},
        },
    ),
    fast_image={"agent": {"n_step": 3}},
    fast_vector={
        "agent": {
            "network": {"state_size": 64},
            "batch_size": 128,
            "replay_ratio": 4,
            "n_step": 10,
            "discount": 0.997,
        },
        "run": {"steps": 100_000},
        "replay": {"min_steps": 1_000},
    },
    paper={
        "agent": {"network": {"frame_stack": 32}},
        "run": {"steps": 5_000_000_000},
        "actor": {"weights_period": 100},
        "replay": {"min_steps": 200_000, "max_steps": 25_000_000},
        "learner": PAPER_LEARNER,
    },
    paper_image=_PAPER_PRIORITIES,
    paper_atari=merge(
        _ATARI,
        _PAPER_PRIORITIES,
        {"env": {"kwargs": {"frame_size": 96, "full_action_space": True}}},
    ),
    paper_vector={
        "agent": {
            "network": {"vector_size": 128, "features": 128, "layer_norm": True},
            "search": {"simulations": 25, "noise_concentration": 0.3},
            "batch_size": 256,
            "replay_ratio": 8,
            "n_step": 5,
            "learning_rate": 3e-3,
            "publish_period": 16,
        },
        "run": {"steps": 1_000_000},
        "actor": {"envs": 8, "weights_period": 1},
        "replay": {"min_steps": 1_000, "max_steps": 1_000_000},
    },
)

GAME_PRESETS: dict[Preset, Tree] = {
    "fast": {
        "agent": {
            "network": BOARD_ENCODER | {"state_size": 128, "support": 10, "projection_size": 0},
            # Wins and losses are far apart, so a small difference between moves is only noise.
            "search": {
                "simulations": 16,
                "candidates": 8,
                "value_scale": 0.1,
                "min_value_range": 0.5,
            },
            "batch_size": 256,
            "replay_ratio": 8,
            "unroll_steps": 3,
            "n_step": 3,
            "discount": 0.99,
            "reanalyse_values": True,
            "reanalyse_share": 0,
            "learning_rate": 4e-3,
            "final_learning_rate_share": 0.05,
            "priority_exponent": 0,
            "epsilon": 0.2,
        },
        "run": {"steps": 1_000_000},
        "actor": {"envs": 128},
        "replay": {"min_steps": 2_000, "max_steps": 100_000},
    },
    "paper": {
        "agent": {"network": {"frame_stack": 1}, "search": {"simulations": 800}, "discount": 1}
    },
}
