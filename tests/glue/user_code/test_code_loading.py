"""Loading, shipping and versioning of users' code."""

import functools
import hashlib
import importlib
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest

from rlwire.glue.errors import OptionError
from rlwire.glue.user_code import provenance
from rlwire.glue.user_code.constructor import UserConstructor
from rlwire.glue.user_code.loading import load_object
from rlwire.glue.user_code.payload import read_code_payload
from rlwire.glue.user_code.resolution import find_code

PROJECT = {
    "lab/agents/main.py": (
        "import sys, pathlib, numpy\n"
        "sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))\n"
        "import common\n"
        "from parts import net\n"
        "def get_values():\n"
        "    import loose.late\n"
        "    return [common.VALUE, net.VALUE, loose.late.VALUE]\n"
    ),
    "lab/common.py": "VALUE = 1",
    "lab/agents/parts/__init__.py": "",
    "lab/agents/parts/net.py": "from .sizes import VALUE",
    "lab/agents/parts/sizes.py": "VALUE = 1",
    "lab/agents/loose/late.py": "VALUE = 1",
}
SPEC = "lab/agents/main.py:get_values"


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def run_in_new_process(program, input_data=b""):
    prelude = "import pickle, sys; from rlwire.glue.user_code.resolution import find_code;"
    command = [sys.executable, "-P", "-c", prelude + program]
    return subprocess.check_output(command, input=input_data).decode().strip()


def test_payload_runs_original_sources_after_edit_and_deletion():
    write_files(PROJECT)
    payload = read_code_payload([SPEC, 3, "fourier"])
    program = f"code = find_code({SPEC!r}); print(code.target(), code.version)"
    expected = run_in_new_process(program)
    assert expected.startswith("[1, 1, 1] ")
    write_files({name: text.replace("= 1", "= 2") for name, text in PROJECT.items()})
    edited = run_in_new_process(program)
    assert edited.startswith("[2, 2, 2] ")
    assert edited[-12:] != expected[-12:]
    shutil.rmtree("lab")
    install = "pickle.load(sys.stdin.buffer).install();"
    assert run_in_new_process(install + program, pickle.dumps(payload)) == expected


def test_payload_exports_sources_by_relative_path():
    write_files(PROJECT)
    expected = {name.removeprefix("lab/"): text.encode() for name, text in PROJECT.items()}
    assert read_code_payload([SPEC]).export_sources() == expected


def test_payload_exports_file_that_defines_closure():
    assert (
        Path(__file__).read_bytes()
        in read_code_payload([make_closure(1)]).export_sources().values()
    )


def test_objects_in_payload_share_their_globals():
    namespace = {"__name__": "__main__"}
    exec("log = []\nappend = lambda: log.append(1)\ncount = lambda: len(log)", namespace)
    functions = [namespace["append"], namespace["count"]]
    payload = read_code_payload(functions)
    received = pickle.loads(pickle.dumps(payload))
    append, count = (received.unpickle_value(payload.pickle_value(f)) for f in functions)
    append()
    assert (count(), namespace["count"]()) == (1, 0)


@pytest.mark.parametrize("has_init_files", [True, False])
def test_file_with_relative_imports_loads_from_any_directory(has_init_files):
    package = f"package_{has_init_files}"
    write_files(
        {
            f"src/{package}/shared.py": "BASE = 1",
            f"src/{package}/agents/sizes.py": "SIZE = 2",
            f"src/{package}/agents/main.py": (
                "from ..shared import BASE\nfrom . import sizes\nTOTAL = BASE + sizes.SIZE"
            ),
        }
    )
    if has_init_files:
        write_files({f"src/{package}/__init__.py": "", f"src/{package}/agents/__init__.py": ""})
    assert load_object(f"src/{package}/agents/main.py:TOTAL") == 3


def test_package_named_like_library_raises_option_error():
    write_files({"numpy/agent.py": "from . import helpers", "numpy/helpers.py": ""})
    with pytest.raises(OptionError, match=r"numpy\.agent.*Rename"):
        load_object("numpy/agent.py:Agent")


def test_modules_with_equal_names_load_from_their_own_directories():
    for directory in "ab":
        write_files({f"{directory}/main.py": "from helpers import NAME"})
        write_files({f"{directory}/helpers.py": f"NAME = {directory!r}"})
    assert [load_object(f"{directory}/main.py:NAME") for directory in "aba"] == ["a", "b", "a"]
    write_files({"a/helpers.py": "NAME = 'c'"})
    assert load_object("a/main.py:NAME") == "c"


def test_version_of_standalone_file_is_digest_of_its_text():
    write_files({"abc.py": "abc = 1"})
    assert find_code("abc.py:abc").version == hashlib.sha256(b"abc = 1").hexdigest()[:12]


def test_outdated_module_gets_distinct_version(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    write_files({"edited_module.py": "def get_reward(): return 1"})
    function = importlib.import_module("edited_module").get_reward
    program = "print(find_code('edited_module:get_reward').version)"
    assert find_code("edited_module:get_reward", function).version == run_in_new_process(program)
    write_files({"edited_module.py": "def get_reward(): return 100"})
    assert find_code("edited_module:get_reward", function).version != run_in_new_process(program)


def make_closure(value):
    return lambda: gymnasium.make("CartPole-v1", max_episode_steps=value)


def make_function_with_default(value):
    return lambda steps=value: steps


def make_class_with_attribute(value):
    class Base:
        space = gymnasium.spaces.Box(0, value, (2,))
        names = frozenset("xyz")

    class Task(Base):
        def reset(self):
            return super().reset()

    return Task


def make_function_with_global(value):
    return eval(
        "lambda: (lambda: TABLE)()", {"TABLE": np.full(2_000, 0.0) + np.arange(2_000) * value}
    )


TARGET_FACTORIES = [
    make_closure,
    make_function_with_default,
    make_class_with_attribute,
    make_function_with_global,
    lambda v: functools.partial(make_closure, v),
]


def test_version_distinguishes_code_without_file():
    targets = [make_target(value) for make_target in TARGET_FACTORIES for value in (1, 2)]
    versions = [find_code("module:name", target).version for target in targets]
    assert len(set(versions)) == len(targets)
    rebuilt_targets = [make_target(1) for make_target in TARGET_FACTORIES]
    assert [find_code("module:name", target).version for target in rebuilt_targets] == versions[::2]


def test_closure_version_is_equal_across_processes():
    # No other process can import the function in the last factory's partial.
    targets = [make_target(value) for make_target in TARGET_FACTORIES[:-1] for value in (1, 2)]
    program = "print(*(find_code('a:b', t).version for t in pickle.load(sys.stdin.buffer)))"
    versions = run_in_new_process(program, cloudpickle.dumps(targets)).split()
    assert versions == [find_code("module:name", target).version for target in targets]


def test_provenance_lists_imported_libraries():
    write_files(PROJECT)
    assert provenance.get_library_versions(read_code_payload([SPEC])) == {"numpy": np.__version__}


def test_provenance_marks_commit_dirty_only_if_code_differs(tmp_path):
    write_files(PROJECT)
    assert provenance.get_git_commits(read_code_payload([SPEC])) == {}
    git = ["git", "-C", "lab", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *arguments], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    root = str(tmp_path / "lab")
    write_files({"lab/notes.txt": "no code"})
    assert provenance.get_git_commits(read_code_payload([SPEC])) == {root: head}
    write_files({"lab/common.py": "VALUE = 3"})
    assert provenance.get_git_commits(read_code_payload([SPEC])) == {root: f"{head}-dirty"}


def test_options_keep_their_typed_values():
    def make(tag: str = "a", note: str | None = None, name="", lambda_=0.9, gain="auto"):
        pass

    constructor = UserConstructor(make, "make")
    options = {"tag": "1.10", "note": "1e3", "name": "007.0", "lambda_": "0.5", "gain": "2"}
    expected = {"tag": "1.10", "note": "1e3", "name": "007.0", "lambda_": 0.5, "gain": 2}
    assert constructor.convert_options(options) == expected
    effective_options = constructor.get_effective_options(options)
    assert effective_options["lambda"] == "0.5" and "lambda_" not in effective_options
    assert constructor.convert_options(effective_options) == expected
    with pytest.raises(OptionError, match="given lambda twice"):
        constructor.convert_options({"lambda": "1", "lambda_": "0"})


def test_unresolvable_annotation_is_ignored():
    write_files({"typed.py": "def make(net: Missing = None, size: int = 3): pass"})
    constructor = UserConstructor(load_object("typed.py:make"), "make")
    assert constructor.convert_options({"size": "4.0"}) == {"size": 4}


def test_spawned_pool_resolves_functions_of_user_file():
    Path("pooled.py").write_text(
        "import multiprocessing, os\n"
        "def get_name_length():\n"
        "    return len(os.path.basename(__file__))\n"
        "def call_in_pool():\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        return pool.apply_async(get_name_length).get(60)\n"
    )
    assert load_object("pooled.py:call_in_pool")() == len("pooled.py")


def test_format_1_pickle_resolves_class_of_user_file(tmp_path):
    Path("rules.py").write_text("")
    (file := tmp_path.resolve() / "learner.py").write_text("import rules\nclass Table: pass")
    module = f"learner_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:12]}"
    table = load_object("learner.py:Table")
    assert pickle.loads(f"c{module}\nTable\n.".encode()) is table
