"""Finds the source files that a user's code imports, by parsing it and without running it."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from rlwire.glue.errors import OptionError
from rlwire.glue.process.context import LIBRARY_PATH

FILE_KEY = ""  # The key in `LocalCode.modules` of the file in `file.py:Name`.
CODE_SPEC = re.compile(r"(?P<location>.+\.py|[^\W\d][\w.]*):(?P<name>[^\W\d][\w.]*)", re.DOTALL)
_ENTRY_POINT = re.compile(r"([^\W\d][\w.]*):[^\W\d]\w*")
_RESERVED_PACKAGES = frozenset({"rlwire", "__main__", *sys.stdlib_module_names})

added_directories: set[str] = set()  # The entries that rlwire has added to `sys.path`.


class Source(NamedTuple):
    """A source file's path and contents."""

    path: str
    text: bytes


@dataclass
class LocalCode:
    """A file or a module, with all that it imports from outside the installed libraries.

    Attributes:
        directories: The directories that its imports need on `sys.path`.
        module_name: The name to import it by, unless it is a standalone file.
        modules: The sources, by module name.
        libraries: The top-level names of the installed packages that it imports.
        edits_path: Whether it changes `sys.path`, so that `modules` may name the wrong files.
    """

    directories: list[str]
    module_name: str = ""
    modules: dict[str, Source] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)
    edits_path: bool = False

    @functools.cached_property
    def file_module(self) -> str | None:
        """The module name of a standalone file, which is unique to its path and contents.

        Pickles in saved agents refer to this name, so its derivation must not change.
        """
        if not (source := self.modules.get(FILE_KEY)):
            return None
        stem = Path(source.path).stem.replace(".", "_")
        return f"{stem}_{compute_digest([os.fsencode(source.path) + source.text])}"


class SourceOutline(NamedTuple):
    """The facts about a source file that rlwire needs.

    Attributes:
        imports: The dotted names that it imports. A relative name keeps its leading dots.
        assigned_names: The names that it assigns to.
        path_strings: The string literals in its calls that change `sys.path`.
        package_depth: The most leading dots in a relative import that is not conditional.
    """

    imports: list[str]
    assigned_names: frozenset[str]
    path_strings: list[str]
    package_depth: int


def scan_code(location: str) -> LocalCode:
    """Read from disk the code at `location`, which is a path that ends in .py or a module name."""
    if not location.endswith(".py"):
        scanner = _ImportScanner([Path.cwd()], location)
        scanner.follow_import(location)
        return scanner.code
    path = Path(location).expanduser().resolve()
    if package_depth := parse_outline(read_source(path)).package_depth:
        return _scan_package_member(path, package_depth)
    scanner = _ImportScanner([path.parent])
    scanner.add_module(FILE_KEY, path)
    return scanner.code


def compute_digest(parts: Iterable[bytes]) -> str:
    """Return a hash of `parts` as 12 hexadecimal digits."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def read_source(path: Path | str) -> bytes:
    """Return the contents of `path`, or raise `OptionError`."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}.") from None


@functools.lru_cache(maxsize=1024)
def parse_outline(text: bytes) -> SourceOutline:
    """Return the outline of the source code `text`."""
    try:
        tree = ast.parse(text)
    except SyntaxError, ValueError:  # Python reports the error if the file is imported.
        tree = ast.parse("")
    imports = []
    assigned_names = set()
    path_strings = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                imports += [alias.name for alias in node.names]
            case ast.ImportFrom():
                prefix = "." * node.level + (f"{node.module}." if node.module else "")
                imports += [prefix + alias.name for alias in node.names]
            case ast.Constant(str(string)) if entry_point := _ENTRY_POINT.fullmatch(string):
                imports.append(entry_point[1])  # As in gymnasium.register.
            case ast.Name(name, ast.Store()):
                assigned_names.add(name)
            case ast.Call(ast.Attribute(ast.Attribute(ast.Name("sys"), "path"))):
                path_strings += [*_find_string_literals(node), ""]
    return SourceOutline(imports, frozenset(assigned_names), path_strings, _get_package_depth(tree))


def _find_string_literals(node: ast.AST) -> Iterator[str]:
    for child in ast.walk(node):
        if isinstance(child, ast.Constant) and isinstance(child.value, str):
            yield child.value


def _get_package_depth(node: ast.AST) -> int:
    if isinstance(node, ast.ImportFrom):
        return node.level
    if isinstance(node, ast.If | ast.Try | ast.expr):  # The file may also work by itself.
        return 0
    return max(map(_get_package_depth, ast.iter_child_nodes(node)), default=0)


def _scan_package_member(path: Path, package_depth: int) -> LocalCode:
    """Read a file that has relative imports as a module of its enclosing package."""
    root = path.parents[min(package_depth, len(path.parents) - 1)]
    while root != root.parent and (root / "__init__.py").is_file():
        root = root.parent
    parts = path.relative_to(root).with_suffix("").parts
    module_name = ".".join(parts).removesuffix(".__init__")
    scanner = _ImportScanner([root, path.parent], module_name)
    scanner.follow_import(module_name)
    if module_name not in scanner.code.modules and not LIBRARY_PATH.search(str(root)):
        raise OptionError(
            f"{path} has a relative import, so it must be imported as {module_name}, but that "
            f"name is invalid or belongs to an installed package. Rename {root / parts[0]}."
        )
    return scanner.code


class _ImportScanner:
    """Collects in `code` the local modules that are reachable through imports."""

    def __init__(self, directories: list[Path], module_name: str = "") -> None:
        self.code = LocalCode(list(map(str, directories)), module_name)
        search_path = [entry for entry in sys.path if entry not in added_directories]
        self._directories = [*directories, *(Path(entry).absolute() for entry in search_path)]

    def add_module(self, name: str, path: Path) -> None:
        if name in self.code.modules:
            return
        source = Source(str(path), read_source(path))
        self.code.modules[name] = source
        outline = parse_outline(source.text)
        for string in outline.path_strings:
            self.code.edits_path = True
            self._directories += [(parent / string).resolve() for parent in path.parents[:3]]
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported_name in outline.imports:
            with contextlib.suppress(ImportError):  # A relative import outside a package.
                self.follow_import(importlib.util.resolve_name(imported_name, package))

    def follow_import(self, dotted_name: str) -> None:
        """Add each module along `dotted_name`, whose last part need not be a module."""
        parts = dotted_name.split(".")
        if parts[0] in _RESERVED_PACKAGES:
            return
        directories = self._find_search_directories(parts[0])
        for part_count, part in enumerate(parts, 1):
            file = _find_module_file(directories, part)
            if not file:  # A directory without __init__.py is a namespace package.
                directories = [directory / part for directory in directories]
                continue
            self.add_module(".".join(parts[:part_count]), file)
            if file.stem != "__init__":
                return
            directories = [file.parent]

    def _find_search_directories(self, package: str) -> Sequence[Path]:
        if PathFinder.find_spec(package, list(filter(LIBRARY_PATH.search, sys.path))):
            self.code.libraries.add(package)
            return []
        if not _find_module_file(self._directories, package):
            with contextlib.suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(package)  # An editable install has its own finder.
                if spec and spec.origin and spec.submodule_search_locations:
                    return [Path(spec.origin).parents[1]]
        return self._directories


def _find_module_file(directories: Sequence[Path], name: str) -> Path | None:
    for directory in directories:
        for file in (directory / name / "__init__.py", directory / f"{name}.py"):
            with contextlib.suppress(OSError):
                if file.is_file():
                    return file
    return None
