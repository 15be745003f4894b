"""Writes the reference pages that come from the code and the .proto files: `make reference`."""

import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
from api_reference import generate_api_page

from rlwire.agents.registry import AGENTS, BASES
from rlwire.cli import app
from rlwire.cli.help_topics import DEFAULT_TOPIC, group_help_records
from rlwire.conformance.suite import RULES
from rlwire.envs.registry import ENVIRONMENTS
from rlwire.glue.options import describe_options

ROOT = Path(__file__).resolve().parents[2]
OUTPUT_DIRECTORY = ROOT / "docs/reference"

# A message, an enum or a service, and the comment above it.
_DEFINITION_PATTERN = re.compile(
    r"^((?://.*\n)*)((?:message|enum|service) (\w+) \{(?s:\}|.*?^\}))", re.M
)


def generate_commands_page() -> Iterator[str]:
    """Yield the paragraphs that describe each command and its flags."""
    yield "# Commands"
    yield "`rlwire COMMAND --help` shows the same. [Concepts](../concepts.md) explains the terms."
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        context = typer.Context(command)
        arguments = [
            parameter.metavar
            for parameter in command.params
            if parameter.param_type_name == "argument"
        ]
        yield f"## rlwire {name}"
        yield f"`{' '.join(['rlwire', name, *arguments])}`"
        yield _escape_markdown(command.help)
        for topic, records in group_help_records(command, context).items():
            rows = [
                [f"`{flag}`", _escape_markdown(text)]
                for flag, text in records
                if "--help" not in flag
            ]
            if topic != DEFAULT_TOPIC:
                yield f"**{topic}**"
            if rows:
                yield _format_table(["Flag", "Meaning"], rows)


def generate_components_page() -> Iterator[str]:
    """Yield the paragraphs that describe each built-in component and its options."""
    yield "# Built-in components"
    yield (
        "`rlwire list NAME` shows the same. Give the options of an agent and its basis with `-A`, "
        "and an environment's with `-E`. A default of `auto` is chosen from the task."
    )
    for title, registry in ("Agents", AGENTS), ("Bases", BASES), ("Environments", ENVIRONMENTS):
        yield f"## {title}"
        first_name_by_options: dict[Any, str] = {}
        for name in registry:
            component_class = registry.load(name)
            yield f"### {name}"
            if registry is ENVIRONMENTS:
                yield f"![The {name} environment](../pictures/{name}.png)"
            yield inspect.getdoc(component_class) or ""
            options = describe_options(component_class.options_model)
            first_name = first_name_by_options.setdefault(options, name)
            if not options:
                yield "It has no options."
            elif first_name != name:
                yield f"It has the options of [{first_name}](#{first_name})."
            else:
                yield _format_table(
                    ["Option", "Takes", "Default", "Meaning"],
                    (
                        [f"`{name}`", type_name.replace("|", ", "), default, description]
                        for name, type_name, default, description in options
                    ),
                )


def generate_messages_page() -> Iterator[str]:
    """Yield the paragraphs that describe each definition in the .proto files."""
    yield "# gRPC messages"
    yield "`rlwire protos DIR` writes these files. [The protocol](protocol.md) shows a session."
    for name in "server", "task", "environment", "agent", "run", "status", "policy":
        source = (ROOT / f"protos/rlwire/v1/{name}.proto").read_text(encoding="utf-8")
        introduction, _, body = source.partition("syntax =")
        yield f"## {name}.proto"
        yield _strip_comment_markers(introduction)
        for comment, definition, title in _DEFINITION_PATTERN.findall(body):
            yield f"### {title}"
            if comment:
                yield _strip_comment_markers(comment)
            yield f"```proto\n{definition}\n```"


def generate_check_page() -> Iterator[str]:
    """Yield the paragraphs that list the conformance rules."""
    yield "# The rules of `rlwire check`"
    yield (
        "Each rule prints `ok`, `skip`, `warn` or `FAIL`. A warning marks behavior that is allowed "
        "but is usually a mistake. A failure sets the exit status to 1. An agent is tested on "
        "tasks with different spaces, and may reject any of them. The check never opens more lanes "
        "or sessions than a server claims. It detects state that they share by comparing runs, "
        "which requires a repeatable server. A game has rules of its own instead of those for "
        "environments, and instead of `steps`, `lanes` and `capacity`."
    )
    titles = {
        None: "Agents and environments",
        "agent": "Agents",
        "environment": "Environments",
        "game": "Games",
    }
    for role, title in titles.items():
        rows = [[f"`{rule.name}`", rule.description] for rule in RULES if rule.role == role]
        yield f"## {title}"
        yield _format_table(["Rule", "Requirement"], rows)


def _strip_comment_markers(comment: str) -> str:
    return _escape_markdown(re.sub(r"^// ?", "", comment, flags=re.M).strip())


def _escape_markdown(text: str) -> str:
    """Change text that Markdown would parse as a link or a tag."""
    return re.sub(r"\] +\[", "; ", text).replace("<", "&lt;")


def _format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.replace("|", r"\|").split()) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def generate_pages() -> dict[Path, str]:
    """Return each page's text, by path."""
    notice = "<!-- Written by `make reference`. Edit the code that it comes from. -->"
    generators = {
        "api.md": generate_api_page,
        "commands.md": generate_commands_page,
        "parts.md": generate_components_page,
        "messages.md": generate_messages_page,
        "check.md": generate_check_page,
    }
    return {
        OUTPUT_DIRECTORY / name: "\n\n".join([notice, *generate_paragraphs()]) + "\n"
        for name, generate_paragraphs in generators.items()
    }


if __name__ == "__main__":
    for path, text in generate_pages().items():
        path.write_text(text, encoding="utf-8")
