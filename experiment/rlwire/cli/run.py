"""`rlwire run` and `rlwire resume`."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from rlwire import experiment
from rlwire.cli import flags
from rlwire.cli.flags import flag, parse_option_flags, with_flags
from rlwire.cli.player_flags import parse_player_flags, parse_player_option_flags
from rlwire.experiment.config.settings import EXECUTION, EXPERIMENT
from rlwire.experiment.scheduling import WORKER_MODULE
from rlwire.experiment.terminal import outlive_terminal
from rlwire.glue.errors import OptionError

_Replicas = list[str] | None  # Each use of the flag names one more replica of a server.


@with_flags(*EXPERIMENT, *EXECUTION)
def run_experiment(
    study: Annotated[
        Path | None, typer.Argument(metavar="[STUDY.toml]", show_default=False)
    ] = None,
    agent: Annotated[
        _Replicas,
        flag(metavar="SPEC", help=f"The agent: {flags.SPEC_FORMS}. Or sb3:NAME or saved:DIR."),
    ] = None,
    env: Annotated[
        _Replicas,
        flag(
            metavar="SPEC",
            help="The environment: the same, gym:ID or pettingzoo:NAME. "
            "Repeat either for replicas.",
        ),
    ] = None,
    player: Annotated[
        list[str] | None,
        flag(
            metavar="NAME=SPEC",
            help="In a game, one player's agent, or self. --agent fills the other players.",
        ),
    ] = None,
    player_options: Annotated[
        list[str] | None, flag("-P", metavar="NAME.KEY=VALUE", help="Set a player's option.")
    ] = None,
    agent_options: flags.AgentOptions = None,
    env_options: flags.EnvOptions = None,
    out: Annotated[
        Path | None,
        flag(metavar="DIR", help="The results directory. [default: a new one in results/]"),
    ] = None,
    **settings: Any,
) -> None:
    """Run an agent on an environment, or a whole study."""
    if study and (agent or env or player or player_options or agent_options or env_options):
        raise OptionError(
            f"{study} was read as a study file, which names its own agents and environments. "
            "Each option needs its own -A or -E."
        )
    outlive_terminal()
    if study:
        with _start_renderer(settings):
            _run_and_print_summary(experiment.run_study, study, out=out, **settings)
    elif (agent or player) and env:
        players = parse_player_flags(player)
        specs = [*(agent or ()), *players.values(), *env]
        with _start_renderer(settings), _start_first_process(specs, settings):
            settings["players"] = players
            settings["player_options"] = parse_player_option_flags(player_options)
            settings["agent_options"] = parse_option_flags(agent_options)
            settings["env_options"] = parse_option_flags(env_options)
            _run_and_print_summary(experiment.run, agent or None, env, out=out, **settings)
    else:
        raise OptionError("give --agent and --env, or a study file. rlwire list shows the names.")


@with_flags(*EXECUTION)
def resume_experiment(
    directory: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)],
    runs: Annotated[int | None, flag(metavar="N", help="Increase the number of runs to N.")] = None,
    episodes: Annotated[
        int | None, flag(metavar="N", help="Extend each run to N episodes.")
    ] = None,
    steps: Annotated[int | None, flag(metavar="N", help="Extend each run to N steps.")] = None,
    study: Annotated[
        Path | None, flag(metavar="FILE", help="Add the new configurations of this edited study.")
    ] = None,
    agent: Annotated[
        _Replicas, flag(metavar="SPEC", help="The agent's new address or path.")
    ] = None,
    env: Annotated[
        _Replicas, flag(metavar="SPEC", help="The environment's new address or path.")
    ] = None,
    player: Annotated[
        list[str] | None, flag(metavar="NAME=SPEC", help="A player's new address or path.")
    ] = None,
    rerun_changed: Annotated[
        bool,
        flag("--rerun-changed", help="Repeat the configurations whose code or data has changed."),
    ] = False,
    accept_changes: Annotated[
        bool, flag("--accept-changes", help="Keep their runs, continue, and record the change.")
    ] = False,
    **settings: Any,
) -> None:
    """Finish an interrupted experiment, or extend a finished one."""
    outlive_terminal()
    with _start_renderer(settings):
        _run_and_print_summary(
            experiment.resume,
            directory,
            runs=runs,
            episodes=episodes,
            steps=steps,
            study=study,
            agent=agent,
            env=env,
            players=parse_player_flags(player),
            rerun_changed=rerun_changed,
            accept_changes=accept_changes,
            **settings,
        )


def _start_renderer(settings: dict[str, Any]) -> AbstractContextManager[None]:
    from rlwire.analysis.plots.renderer import fork_renderer

    return nullcontext() if settings["picture"] is False else fork_renderer()


def _start_first_process(
    specs: list[str], settings: dict[str, Any]
) -> AbstractContextManager[None]:
    """A user's file needs a process, which can import its libraries while this one does."""
    from rlwire.glue.process.runner import spawn_process_early
    from rlwire.glue.user_code.loading import get_spec_file

    runs_elsewhere = settings["debug"] or settings["in_process"] or settings["spawn"]
    if any(map(get_spec_file, specs)) and not runs_elsewhere:
        return spawn_process_early(WORKER_MODULE)
    return nullcontext()


def _run_and_print_summary(function: Callable[..., Any], *arguments: Any, **settings: Any) -> None:
    from rlwire.analysis.summary import format_summary

    try:
        results = function(*arguments, **settings)
    except experiment.IncompleteError as error:
        if len(error.results.runs):
            print(format_summary(error.results), flush=True)
        raise
    print(format_summary(results))
    if results.manifest.held_out and (held_out := results.held_out):
        print("\nHeld-out environments, with each agent's best setting in training:\n")
        print(format_summary(held_out))
    if not (settings["debug"] or settings["in_process"]):  # No user's object needs finalizing.
        gc.freeze()  # Python's shutdown would search all the libraries' objects for garbage.
