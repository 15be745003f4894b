"""Module state that cannot be pickled, in its own file because it prevents snapshots."""

import itertools

from components import OneStepEnv

STEP_COUNTER = itertools.count(1)


class Env(OneStepEnv):
    def compute_reward(self, action):
        return next(STEP_COUNTER)
