"""The code and the bytes that the pages quote match the implementation."""

import re
import sys

import numpy as np
from gymnasium import spaces

from rlwire.agents.registry import AGENTS, BASES
from rlwire.envs.registry import ENVIRONMENTS
from rlwire.glue.protocol.array_codec import BatchCodec
from rlwire.glue.spaces import Layout
from support import ROOT


def read_code_blocks(language, page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_quoted_javascript_matches_the_example():
    sources = "".join(file.read_text() for file in ROOT.glob("examples/javascript/*.js"))
    for block in read_code_blocks("js", "how-to/write-a-server.md"):
        assert block in sources


def test_quoted_r_program_matches_the_example():
    expected = (ROOT / "examples/r/corridor.R").read_text()
    assert read_code_blocks("r", "how-to/exchange-lines.md") == [expected]


def test_documented_batch_matches_codec_output():
    (hex_dump,) = read_code_blocks("text", "reference/protocol.md")
    layout = Layout(
        spaces.Dict(mode=spaces.Discrete(3), position=spaces.Box(-2, 2, (2,), np.float32))
    )
    batch = layout.stack(
        [{"mode": 1, "position": (0.5, 1)}, {"mode": 2, "position": (-2, 0)}], "observation"
    )
    arrays = [bytes.fromhex(line.split(maxsplit=1)[1]) for line in hex_dump.splitlines()]
    assert BatchCodec.encode(batch) == arrays


def test_documented_components_run_once_registered(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "parts", type(sys)("parts"))
    blocks = read_code_blocks("python", "how-to/add-a-component.md")
    (source,) = (block for block in blocks if block.startswith("# parts.py\n"))
    exec(source, vars(sys.modules["parts"]))
    for registry, class_name in (BASES, "Bias"), (AGENTS, "Bandit"), (ENVIRONMENTS, "Levers"):
        monkeypatch.setitem(registry._import_paths, class_name.lower(), f"parts:{class_name}")
    options = {"basis": "bias"}
    results = run("bandit", "levers", agent_options=options, runs=2, episodes=5, save_agents=True)
    assert results.episodes["return"].tolist() == [0, 1, 2, 2, 2] * 2
    sarsa_results = run("sarsa", "levers", agent_options=options | {"epsilon": 0.5}, evaluate=1)
    assert (sarsa_results.evaluation["return"] == 2).all()
