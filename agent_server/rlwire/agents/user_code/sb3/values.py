"""The values that a Stable-Baselines3 policy assigns to observations."""

from typing import Any

import torch


def compute_values(policy: Any, observations: Any) -> torch.Tensor:
    """Return a row for each of `observations`, which are as `policy.obs_to_tensor` returns them.

    A row holds DQN's value of each action, or else one value: the state's for A2C and PPO, and
    the greedy action's for DDPG, SAC and TD3, by the lowest of their critics.
    """
    if hasattr(policy, "q_net"):
        return policy.q_net(observations)
    if hasattr(policy, "critic"):
        actions = policy._predict(observations, deterministic=True)
        return torch.cat(policy.critic(observations, actions), dim=1).amin(dim=1, keepdim=True)
    return policy.predict_values(observations)
