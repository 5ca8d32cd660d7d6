import os
from contextlib import closing

import numpy as np
import psutil
import pytest

from rlfleet.core.settings import EnvSettings
from rlfleet.envs.factory import make_envs
from tests.support.envs import Counting

ZEROS = np.zeros(3, np.int64)


class Breaking(Counting):
    """Action 1 raises, and action 2 ends the process."""

    def step(self, action):
        if action == 2:
            os._exit(7)
        assert action == 0, "boom"
        return super().step(action)


@pytest.fixture
def envs():
    settings = EnvSettings(name=f"{__name__}:Breaking", processes=2)
    with closing(make_envs(settings, count=3, seed=0)) as envs:
        yield envs


def episode_steps(step):
    return step.observations["observation"][:, 2].tolist()


def test_they_step_in_lockstep_and_end_with_their_vector(envs):
    steps = [envs.reset(), *(envs.step(ZEROS) for _ in range(6))]
    assert [episode_steps(step) for step in steps] == [[n] * 3 for n in (0, 1, 2, 3, 4, 5, 0)]
    assert steps[5].last.all() and steps[5].terminal.all() and steps[6].first.all()
    assert steps[4].reward.tolist() == [4] * 3
    assert len(set(steps[0].observations["observation"][:, 0])) == 3, "they share a seed"
    before = len(psutil.Process().children())
    envs.close()
    assert len(psutil.Process().children()) == before - 2


def test_a_fault_or_a_crash_costs_only_its_own_episodes(envs, caplog):
    envs.reset()
    assert episode_steps(envs.step(np.array([0, 0, 1]))) == [1, 1, 0]
    assert "In environment 2 of" in caplog.text and "boom" in caplog.text
    step = envs.step(np.array([0, 2, 0]))
    assert episode_steps(step) == [2, 0, 0] and step.first.tolist() == [False, True, True]
    assert "Exit code 7 ended the process of environments 1 to 2" in caplog.text
    assert episode_steps(envs.step(ZEROS)) == [3, 1, 1] and envs.faults == 2
