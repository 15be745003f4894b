"""Formats the public Python API as plain Markdown, from its source and docstrings."""

import ast
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from itertools import batched
from typing import Any

# The title of each section, and the names that it describes.
PUBLIC_NAMES = {
    "Experiments": [
        "rlwire.experiment.run",
        "rlwire.experiment.run_study",
        "rlwire.experiment.resume",
        "rlwire.experiment.report",
        "rlwire.experiment.Stepper",
        "rlwire.experiment.IncompleteError",
        "rlwire.experiment.Diverged",
    ],
    "Results and saved agents": [
        "rlwire.experiment.load",
        "rlwire.experiment.Results",
        "rlwire.agents.frozen.agent.FrozenAgent",
    ],
    "Bases": ["rlwire.agents.make_basis", "rlwire.agents.bases.standalone.StandaloneBasis"],
    "Gymnasium clients": ["rlwire.gym.RemoteEnv", "rlwire.gym.RemoteVectorEnv"],
    "Batched components": [
        "rlwire.glue.interfaces.Agent",
        "rlwire.glue.interfaces.Environment",
        "rlwire.glue.interfaces.Session",
        "rlwire.glue.interfaces.Timestep",
        "rlwire.glue.interfaces.Decision",
        "rlwire.glue.task.Task",
    ],
    "Base classes of built-in components": [
        "rlwire.glue.options.Options",
        "rlwire.agents.bases.basis.Basis",
        "rlwire.agents.linear.LinearAgent",
        "rlwire.agents.linear.LinearOptions",
        "rlwire.envs.builtin.BuiltinEnvironment",
    ],
    "Exact tools": [
        "rlwire.glue.exact.Chain",
        "rlwire.glue.exact.eta",
        "rlwire.agents.ibp.batch.batch_ibp",
    ],
}
# Users receive these from other calls, so their constructors are not public.
_RETURNED_CLASSES = {"FrozenAgent", "IncompleteError", "Results", "StandaloneBasis"}
_MAX_SIGNATURE_WIDTH = 80
_SECTION_PATTERN = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises|Examples?|Settings):\n((?: {4}.*\n|\n)*)", re.M
)


def generate_api_page() -> Iterator[str]:
    """Yield the paragraphs that describe each of `PUBLIC_NAMES`."""
    yield "# Python API"
    yield "<!-- fmt:off -->"  # Ruff would format the signatures as if they were programs.
    yield "[Run from Python](../how-to/python.md) has complete examples."
    yield "\n".join(
        f"- **{title}:** " + ", ".join(_format_link(name.rpartition(".")[2]) for name in names)
        for title, names in PUBLIC_NAMES.items()
    )
    for title, names in PUBLIC_NAMES.items():
        yield f"## {title}"
        for qualified_name in names:
            module, _, name = qualified_name.rpartition(".")
            target = pkgutil.resolve_name(qualified_name)
            yield f"### {name}"
            describe = _describe_class if inspect.isclass(target) else _describe_function
            yield from describe(name, target, f"from {module} import {name}\n\n")


def _describe_function(name: str, function: Any, preamble: str = "") -> Iterator[str]:
    yield _format_code(preamble + _format_signature(f"def {name}", function))
    yield from _format_docstring(function.__doc__)


def _describe_class(name: str, class_: type, preamble: str) -> Iterator[str]:
    source = textwrap.dedent(inspect.getsource(class_))
    definition: Any = ast.parse(source).body[0]
    method_names = {node.name for node in definition.body if isinstance(node, ast.FunctionDef)}
    bases = ", ".join(map(ast.unparse, definition.bases))
    lines = [f"class {name}({bases}):" if bases else f"class {name}:"]
    members = _list_fields(definition, source.splitlines())
    if "__init__" in method_names and name not in _RETURNED_CLASSES:
        members.append(_format_signature("def __init__", class_.__init__))
    lines += [textwrap.indent(member, "    ") for member in members]
    yield _format_code(preamble + "\n".join(lines).removesuffix(":"))
    yield from _format_docstring(class_.__doc__)

    for member_name, member in vars(class_).items():
        is_public = not member_name.startswith("_") or member_name == "__call__"
        if not (is_public and member_name in method_names and _get_function(member).__doc__):
            continue  # An override without a docstring is described by its base class.
        yield f"#### `{name}.{member_name}`"
        if isinstance(member, property | cached_property):
            return_type = ast.unparse(_parse_function(_get_function(member)).returns)
            yield _format_code(f"{member_name}: {return_type}")
            yield from _format_docstring(member.__doc__)
        else:
            decorator = "@classmethod\n" if isinstance(member, classmethod) else ""
            yield from _describe_function(member_name, _get_function(member), decorator)


def _get_function(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, cached_property) else inspect.unwrap(member)


def _list_fields(definition: ast.ClassDef, source_lines: list[str]) -> list[str]:
    """Return the source of each public annotated attribute, with its comments."""
    fields = []
    for node in definition.body:
        if isinstance(node, ast.AnnAssign) and not ast.unparse(node.target).startswith("_"):
            start = node.lineno - 1
            while source_lines[start - 1].lstrip().startswith("#"):
                start -= 1
            fields.append(textwrap.dedent("\n".join(source_lines[start : node.end_lineno])))
    return fields


def _parse_function(function: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def _format_signature(prefix: str, function: Any) -> str:
    """Return the signature as the source declares it, which keeps the names of type aliases."""
    definition = _parse_function(function)
    arguments = definition.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(_format_parameter, positional, defaults, strict=True))
    if arguments.posonlyargs:
        parameters.insert(len(arguments.posonlyargs), "/")
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append(f"*{ast.unparse(arguments.vararg) if arguments.vararg else ''}")
    parameters += map(_format_parameter, arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")
    suffix = f" -> {ast.unparse(definition.returns)}"
    line = f"{prefix}({', '.join(parameters)}){suffix}"
    if len(line) <= _MAX_SIGNATURE_WIDTH:
        return line
    return "\n".join([f"{prefix}(", *(f"    {text}," for text in parameters), f"){suffix}"])


def _format_parameter(parameter: ast.arg, default: ast.expr | None) -> str:
    return ast.unparse(parameter) + (f" = {ast.unparse(default)}" if default else "")


def _format_docstring(docstring: str | None) -> Iterator[str]:
    """Yield the paragraphs of a Google-style docstring."""
    description, *sections = _SECTION_PATTERN.split(inspect.cleandoc(docstring or "") + "\n")
    yield description.strip()
    for title, indented_body, following_text in batched(sections, 3, strict=True):
        body = textwrap.dedent(indented_body).strip()
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
        named_entries = [entry.partition(": ")[::2] for entry in entries]
        match title:
            case "Example" | "Examples":
                yield _format_code(re.sub(r" +# doctest:.*", "", body), "pycon")
            case "Returns" | "Yields":
                yield f"**{title}:** {' '.join(entries)}"
            case "Settings":
                names = ", ".join(f"`{name}`" for name, _ in named_entries)
                yield f"**Settings**, with the meanings of [the flags](commands.md): {names}."
            case _:
                yield f"**{'Parameters' if title == 'Args' else title}:**"
                yield "\n".join(f"- `{name}`: {text}" for name, text in named_entries)
        if following_text.strip():
            yield following_text.strip()


def _format_code(code: str, language: str = "python") -> str:
    return f"```{language}\n{code}\n```"


def _format_link(heading: str) -> str:
    return f"[`{heading}`](#{heading.lower()})"
