"""Validation of masks, byte order, actions and sessions."""

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.envs.gymnasium.factory import GymEnvironmentFactory
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.interfaces import Decision, Timestep
from rlwire.glue.loop.random_policy import RandomPolicy
from rlwire.glue.task import FIRST, MID, TERMINATED, Task
from rlwire.glue.validation.checks import ValueCheck, validate_decision
from rlwire.glue.validation.masks import attach_masks
from rlwire.glue.validation.sessions import open_environment
from rlwire.glue.validation.steps import ByteOrderCheck

LANES = np.int32([2, 5])
TASK = Task(spaces.Discrete(1), spaces.Discrete(3))
EMPTY_MASK_INFO = {"action_mask": [0, 0, 0]}


def extract_info_masks(*infos, step_types=(MID, MID)):
    timestep = Timestep(np.uint8(step_types), np.zeros(2), (np.int32([0, 0]),), infos)
    return attach_masks(TASK, LANES, timestep, "it").masks


def validate_box_actions(*actions):
    task = Task(spaces.Discrete(1), spaces.Box(-1, 1, (2,)))
    check_actions = ValueCheck(task.actions, "action", "it")
    decision = Decision((np.float32(actions),))
    return validate_decision(decision, LANES, np.uint8([MID, MID]), check_actions)


def test_info_without_mask_gives_no_masks():
    assert extract_info_masks({"a": 1}, {}) is None


def test_masks_are_read_from_info():
    masks = extract_info_masks({"action_mask": [True, False, True]}, {})
    assert masks.tolist() == [[1, 0, 1], [1, 1, 1]]


def test_masks_are_read_from_dict_observations():
    space = spaces.Dict({"action_mask": spaces.Box(0, 1, (3,)), "cell": spaces.Discrete(4)})
    observations = np.float32([[0, 1, 0], [1, 1, 0]]), np.int32([0, 0])
    timestep = Timestep(np.uint8([MID, MID]), np.zeros(2), observations)
    masks = attach_masks(Task(space, spaces.Discrete(3)), LANES, timestep, "it").masks
    assert masks.dtype == np.uint8
    assert masks.tolist() == [[0, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize("mask", [[0, 2], [0, 1, 2], "110", [[1], [1, 0]], [0, -np.inf, 0]])
def test_malformed_mask_is_rejected(mask):
    with pytest.raises(ProtocolError, match="a mask has 3 entries"):
        extract_info_masks({"action_mask": mask}, {"action_mask": mask})


def test_empty_mask_is_allowed_at_episode_end():
    assert extract_info_masks({}, EMPTY_MASK_INFO, step_types=(MID, TERMINATED)).all()


def test_empty_mask_is_rejected_in_mid_episode():
    with pytest.raises(ProtocolError, match="allows nothing in lane 5"):
        extract_info_masks({}, EMPTY_MASK_INFO)


def test_random_policy_is_uniform_over_allowed_actions():
    count = 6_000
    policy = RandomPolicy(range(count), Task(spaces.Discrete(1), spaces.Discrete(5)))
    masks = np.tile(np.uint8([0, 1, 1, 0, 1]), (count, 1))
    timestep = Timestep(np.full(count, FIRST, np.uint8), np.zeros(count), (), (), masks)
    (actions,) = policy.step(np.arange(count, dtype=np.int32), timestep).actions
    frequencies = np.bincount(actions, minlength=5) / count
    assert frequencies[[0, 3]].tolist() == [0, 0]
    assert frequencies[[1, 2, 4]] == pytest.approx(1 / 3, abs=0.025)


def test_big_endian_rewards_are_rejected():
    with pytest.raises(ProtocolError, match=r"which is -1 in the other byte order"):
        ByteOrderCheck("it")(np.float64([0, -1, -1, 2.5]).byteswap())


def test_tiny_rewards_pass_byte_order_check():
    for initial_distance in np.linspace(27.2, 9, 200):  # The far tail of a Gaussian reward.
        check = ByteOrderCheck("it")
        for distance in initial_distance - np.arange(10) / 100:
            if check.is_undecided:
                check(np.exp([-(distance**2)]))
        assert not check.is_undecided


def test_non_finite_action_marks_lane_as_diverged():
    assert validate_box_actions([0, 0], [0, np.nan]).diverged == [5]


def test_out_of_bounds_action_is_rejected():
    with pytest.raises(ProtocolError, match=r"action\[0\] = 3.0 in lane 2"):
        validate_box_actions([3, 0], [0, np.nan])


def test_unsupported_exploring_starts_are_rejected():
    with pytest.raises(OptionError, match="offers no exploring starts"):
        open_environment(GymEnvironmentFactory("gym:FrozenLake-v1"), {}, [0], [0], True)


def test_empty_leaf_supports_signature_and_random_actions():
    task = Task(spaces.Discrete(1), spaces.Tuple([spaces.Box(0, 1, (0,)), spaces.Discrete(1)]))
    assert "int32[] from 0 to 0" in task.actions.signature()
    timestep = Timestep(np.uint8([FIRST]), np.zeros(1), (np.int32([0]),))
    actions = RandomPolicy([0], task).step(np.int32([0]), timestep).actions
    assert [array.tolist() for array in actions] == [[[]], [0]]
