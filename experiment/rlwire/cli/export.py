"""`rlwire export`."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rlwire.cli import saved_agents
from rlwire.cli.flags import flag
from rlwire.glue.errors import OptionError

if TYPE_CHECKING:
    from rlwire.agents.frozen.agent import FrozenAgent

_DEFAULT_PATH = Path("policy.onnx")


def export_policy(
    directory: saved_agents.Directory,
    out: Annotated[Path, flag(metavar="FILE", help="The file to write.")] = _DEFAULT_PATH,
    run: saved_agents.Run = "best",
    config: saved_agents.Config = None,
    player: saved_agents.Player = None,
    mask: Annotated[bool, flag("--mask", help="Add the input action_mask.")] = False,
    normalize: saved_agents.Normalize = True,
    minari: Annotated[
        str | None,
        flag(metavar="ID", help="Instead, write all recorded transitions as this Minari dataset."),
    ] = None,
    trust: saved_agents.Trust = False,
) -> None:
    """Write a saved agent's greedy policy as an ONNX file, or transitions as a Minari dataset."""
    if minari is not None:
        if out != _DEFAULT_PATH or run != "best" or mask or not normalize:
            raise OptionError(
                "--minari writes every run under MINARI_DATASETS_PATH, so it takes only --config "
                "and --trust."
            )
        return _export_transitions(directory, saved_agents.parse_index(config), minari, trust)
    _require_library("onnx")
    with saved_agents.load_frozen_agent(
        directory, config, run, normalize, trust, player=player
    ) as agent:
        model = _build_model(agent, mask)
    out.write_bytes(model)
    print(f"policy in {out}: {agent.origin}")


def _export_transitions(
    directory: Path, config: int | str | None, dataset_id: str, trust: bool
) -> None:
    from rlwire.experiment.datasets.minari_format import write_minari_dataset
    from rlwire.experiment.datasets.recorded import Recording
    from rlwire.experiment.storage.results import load

    recording = Recording(load(directory), config, trust, "--config N")
    print(f"dataset {dataset_id} in {write_minari_dataset(recording, dataset_id)}")


def _build_model(agent: FrozenAgent, masked: bool) -> bytes:
    from rlwire.agents.export.policy import build_policy_model

    session = agent.session
    name = agent.description.name
    if hasattr(agent, "weights"):
        return build_policy_model(session.learner, masked=masked, transform=session.transform)
    if not hasattr(agent, "model"):
        raise OptionError(
            f"only a built-in learner or an sb3: agent can be exported, not {name}. "
            "rlwire serve takes any saved agent."
        )
    if masked:
        raise OptionError(f"--mask needs a built-in learner, since {name} ignores masks.")
    _require_library("onnxscript")
    from rlwire.agents.export.sb3 import build_sb3_model

    return build_sb3_model(agent.model, session.task, session.transform)


def _require_library(name: str) -> None:
    if not find_spec(name):
        raise OptionError(f"export needs the {name} library. Install rlwire with its onnx extra.")
