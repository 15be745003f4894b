"""The registries of built-in agents and bases."""

from typing import Any

from rlwire.glue.registry import Registry

AGENTS = Registry[Any](
    "agent",
    {
        "sarsa": "rlwire.agents.sarsa.agent:Sarsa",
        "expected-sarsa": "rlwire.agents.sarsa.agent:ExpectedSarsa",
        "q-learning": "rlwire.agents.sarsa.agent:QLearning",
        "fitted-q": "rlwire.agents.fitted.agent:FittedQ",
        "ibp-v": "rlwire.agents.ibp.agent:IbpV",
        "td": "rlwire.agents.td.agent:Td",
        "random": "rlwire.agents.builtin:RandomAgent",
    },
)

# So much of their training is exploration that only an evaluation shows what they have learned.
EXPLORING_AGENTS = frozenset({"fitted-q"})

BASES = Registry[Any](
    "basis",
    {
        "observed": "rlwire.agents.bases.observed:Observed",
        "fourier": "rlwire.agents.bases.fourier:Fourier",
        "random-fourier": "rlwire.agents.bases.random_fourier:RandomFourier",
        "rbf": "rlwire.agents.bases.rbf:Rbf",
        "polynomial": "rlwire.agents.bases.polynomial:Polynomial",
        "pvf": "rlwire.agents.bases.pvf.basis:Pvf",
        "tiles": "rlwire.agents.bases.tiles:Tiles",
        "tabular": "rlwire.agents.bases.tabular:Tabular",
        "identity": "rlwire.agents.bases.inputs:Identity",
    },
)
