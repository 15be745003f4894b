"""Identifies an external program: its kind, its role, and its command or port."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from rlwire.glue.interfaces import Role
from rlwire.glue.process.child import split_command
from rlwire.glue.transport.sockets import parse_port

ProgramKind = Literal["pipe", "lines", "rlglue:cmd", "rlglue"]

_COMMAND_KINDS: tuple[ProgramKind, ...] = ("pipe", "rlglue:cmd")
_PORT_KINDS: tuple[ProgramKind, ...] = ("lines", "rlglue")
_CODE_SUFFIXES = frozenset(
    """
    .bash .cjs .clj .cs .cts .dart .dll .exs .fsx .go .groovy .hs .jar .java .jl .js .kts .lisp
    .lua .m .mjs .mts .php .pl .ps1 .py .pyz .r .rb .rkt .scala .sh .swift .tcl .ts .wasm
    """.split()  # noqa: SIM905
)


class ProgramIdentity(NamedTuple):
    """The name and the version that the results record for a program."""

    name: str
    version: str = ""


@dataclass(frozen=True)
class ProgramSpec:
    """An agent or an environment that is an external program.

    Attributes:
        kind: The spec's prefix, which selects the protocol and how the program is reached.
        role: Whether the program is the agent or the environment.
        text: The spec as the user wrote it, such as `pipe:Rscript corridor.R`.
        command: The command to start, for `pipe` and `rlglue:cmd`.
        port: The port to listen on, for `lines` and `rlglue`. 0 selects a free port.
    """

    kind: ProgramKind
    role: Role
    text: str
    command: tuple[str, ...] = ()
    port: int = 0

    @classmethod
    def parse(cls, role: Role, text: str) -> Self | None:
        """Return the spec that `text` describes, or None if it has no program's prefix."""
        for kind in _COMMAND_KINDS:
            if text.startswith(f"{kind}:"):
                return cls(kind, role, text, command=tuple(split_command(text, f"{kind}:")))
        for kind in _PORT_KINDS:
            if text.startswith(f"{kind}:"):
                return cls(kind, role, text, port=parse_port(text, f"{kind}:"))
        return None

    def compute_identity(self) -> ProgramIdentity:
        """Hash the command and the code files that it names, so that an edit is detected."""
        if not self.command:
            return ProgramIdentity(self.text)
        name = Path(self.command[0]).name
        digest = hashlib.sha256(repr(list(self.command)).encode())
        for index, argument in enumerate(self.command):
            is_code = index == 0 or Path(argument).suffix.lower() in _CODE_SUFFIXES
            if is_code and os.path.isfile(argument) and os.access(argument, os.R_OK):
                with open(argument, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
                name = Path(argument).name
        return ProgramIdentity(name, digest.hexdigest()[:12])
