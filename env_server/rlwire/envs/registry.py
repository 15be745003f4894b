"""The registry of built-in environments."""

from typing import Any

from rlwire.glue.registry import Registry

ENVIRONMENTS = Registry[Any](
    "environment",
    {
        "acrobot": "rlwire.envs.acrobot:Acrobot",
        "mountain-car": "rlwire.envs.mountain_car:MountainCar",
        "room": "rlwire.envs.room:Room",
        "random-chain": "rlwire.envs.random_chain:RandomChain",
    },
)
