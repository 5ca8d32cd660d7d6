"""An environment that takes time but no CPU, so that actors scale even on a small machine."""

import time

import gymnasium


class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


def make():
    return Slow(gymnasium.make("CartPole-v1"))
