"""Groups the flags of `rlwire run` and `rlwire resume` by topic in `--help`."""

from typing import Any, override

from typer.core import TyperCommand

from rlwire.experiment.config.settings import BUDGET, CONNECTION

DEFAULT_TOPIC = "Options"
_PARAMETERS_BY_TOPIC = {
    "Agent and environment": ("agent", "env", "agent_options", "env_options", "num_envs"),
    "Games": ("player", "player_options"),
    "Runs and budget": ("runs", "seed", *BUDGET),
    "Changed code or study": ("study", "rerun_changed", "accept_changes"),
    "Evaluation": ("evaluate", "evaluate_every", "evaluate_steps", "evaluate_only"),
    "Saved agents and data": ("save_agents", "load", "record", "dataset", "trust"),
    "Output": ("out", "log_every", "checkpoints", "tensorboard", "progress", "picture"),
    "Execution": ("workers", "lanes", "dask", "snapshot_seconds", "in_process", "debug"),
    "Servers": ("spawn", "link", *CONNECTION),
}


def group_help_records(command: Any, context: Any) -> dict[str, list[tuple[str, str]]]:
    """Return the usage and the description of each visible flag of `command`, by topic."""
    records = {
        parameter.name: record
        for parameter in command.get_params(context)
        if parameter.param_type_name == "option" and (record := parameter.get_help_record(context))
    }
    topics = _PARAMETERS_BY_TOPIC if isinstance(command, TopicCommand) else {}
    groups = {
        topic: [records.pop(name) for name in names if name in records]
        for topic, names in topics.items()
    }
    groups[DEFAULT_TOPIC] = list(records.values())
    return {topic: group for topic, group in groups.items() if group}


class TopicCommand(TyperCommand):
    """A command whose help has a section for each topic. Typer's own panels would import Rich."""

    @override
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for topic, records in group_help_records(self, ctx).items():
            with formatter.section(topic):
                formatter.write_dl(records)
