"""The runner gives each use of loaded code a new process, and cleans up after it."""

import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlwire.glue.errors import RlwireError
from rlwire.glue.process.context import RemoteCall
from rlwire.glue.process.python_process import ProcessExitedError, build_process_environment
from rlwire.glue.process.runner import Runner
from support import wait_until
from support.processes import has_exited

EXECUTOR_MODULE = """
import atexit, ctypes, gzip, os, signal, socket, subprocess, sys, tempfile, threading, time

def load_source(context, source):
    global loader_pid
    loader_pid = os.getpid()
    exec(compile(source, "/user/module.py", "exec"), globals())
    return True

def run_source(context, source):
    exec(source, globals())
    context.connection.send(globals().get("result"))
"""
START_DETACHED = "result = subprocess.Popen(['sleep', '600'], start_new_session=True).pid"


@pytest.fixture
def create_template(tmp_path, monkeypatch):
    """Return a function that creates a template from the source code that it should load."""
    Path("executor.py").write_text(EXECUTOR_MODULE)
    (tmp_path / "site-packages").mkdir()
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(tmp_path), str(tmp_path / "site-packages")])
    )
    with Runner("executor", str(tmp_path)) as runner:
        yield lambda source="": runner.create_template(
            RemoteCall("executor:load_source", source=source)
        )


def start_source(template, source):
    process = template.start_process()
    process.call_function(RemoteCall("executor:run_source", source=source))
    return process


def run_source(template, source):
    """Run `source` in a new process, and return its variable `result` after the process exits."""
    process = start_source(template, source)
    try:
        return process.receive()
    finally:
        process.shut_down()


def test_forks_share_one_load_and_no_state(create_template):
    template = create_template("calls = []")
    source = "calls.append(1); result = len(calls), loader_pid, os.getpid()"
    call_counts, loader_pids, pids = zip(
        *(run_source(template, source) for _ in range(8)), strict=True
    )
    assert set(call_counts) == {1}
    assert len(set(loader_pids)) == 1
    assert len({*pids, *loader_pids}) == 9


@pytest.mark.parametrize(
    "source",
    [
        "threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
        "listener = socket.create_server(('127.0.0.1', 0))",
        "child = subprocess.Popen(['sleep', '600'])",
        "database = open('database', 'a+b')",
        "log = gzip.open('log.gz', 'ab')",
        "atexit.register(len, '')",
    ],
    ids=["thread", "socket", "child", "updated-file", "compressed-file", "exit-handler"],
)
def test_unsafe_template_is_loaded_again_for_each_process(create_template, source):
    template = create_template(source)
    for _ in range(2):
        assert run_source(template, "result = loader_pid == os.getpid()")


def test_spare_that_conflicts_with_running_process_is_replaced(create_template):
    template = create_template(
        "import fcntl\nlock = open('lock', 'a+')\nfcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    )
    with template.start_process():
        assert template.wait_until_loaded(60)
    assert run_source(template, "result = 1") == 1


def test_load_error_is_raised_in_parent(create_template):
    with pytest.raises(RlwireError, match="ZeroDivisionError"):
        create_template("1 / 0").start_process()


def test_each_fork_reads_inherited_file_from_same_offset(create_template):
    Path("data").write_bytes(b"abc")
    template = create_template("data = open('data', 'rb', buffering=0); data.read(1)")
    assert [run_source(template, "result = data.read(1)") for _ in range(2)] == [b"b", b"b"]


def test_inherited_log_gets_each_line_once(create_template):
    template = create_template("log = open('log', 'w'); log.write('loaded ')")
    for _ in range(2):
        run_source(template, "log.write('ran ')")
    assert Path("log").read_text() == "loaded ran ran "


def test_temporary_directory_lasts_as_long_as_template(create_template):
    template = create_template("directory = tempfile.TemporaryDirectory()")
    path = run_source(template, "result = directory.name")
    assert run_source(template, "result = os.path.isdir(directory.name)")
    template.close()
    assert not os.path.exists(path)


def test_unclosed_file_is_flushed_at_exit(create_template):
    run_source(
        create_template(),
        "class Holder: log = gzip.open('log.gz', 'wt')\nHolder.log.write('data')",
    )
    assert gzip.decompress(Path("log.gz").read_bytes()) == b"data"


def test_threads_exit_handlers_and_output_finish_at_exit(capfd, create_template):
    source = (
        "atexit.register(print, 'handler', end='')\n"
        "threading.Timer(0.05, print, ['thread']).start()"
    )
    run_source(create_template(), source)
    assert capfd.readouterr().out == "thread\nhandler"


def test_import_time_exit_handler_runs_only_in_used_processes(create_template):
    template = create_template(
        "atexit.register(lambda: print(result, file=open('log', 'a'))); result = 0"
    )
    for value in (1, 2):
        run_source(template, f"result = {value}")
    template.close()
    assert Path("log").read_text() == "1\n2\n"


def test_template_preloads_library_that_fork_imported(create_template):
    Path("site-packages/library.py").write_text("import os\nimporter_pid = os.getpid()")
    template = create_template()
    source = "import library; result = library.importer_pid == loader_pid"
    assert [run_source(template, source) for _ in range(2)] == [False, True]


def test_library_is_not_preloaded_if_user_code_configures_it(create_template):
    Path("site-packages/library.py").write_text("import os\nmode = os.environ.get('LIBRARY_MODE')")
    template = create_template("def configure(): os.environ['LIBRARY_MODE'] = 'headless'")
    source = "configure(); import library; result = library.mode"
    assert [run_source(template, source) for _ in range(2)] == ["headless"] * 2


def test_library_that_starts_thread_is_imported_by_each_fork(create_template):
    Path("site-packages/library.py").write_text(
        "import threading, time\n"
        "thread = threading.Thread(target=time.sleep, args=[60], daemon=True)\n"
        "thread.start()"
    )
    template = create_template()
    for _ in range(3):
        assert run_source(template, "import library; result = library.thread.is_alive()")


def test_detached_descendant_ends_with_its_process(create_template):
    assert has_exited(run_source(create_template(), START_DETACHED))


def test_kill_ends_only_descendants_of_killed_process(create_template):
    template = create_template()
    with (
        start_source(template, START_DETACHED) as killed,
        start_source(template, START_DETACHED) as other,
    ):
        orphan_pid = killed.receive()
        other_pid = other.receive()
        os.kill(killed.pid, signal.SIGKILL)
        assert killed.was_killed()
        assert has_exited(orphan_pid)
        assert not has_exited(other_pid)


def test_killed_template_is_replaced(create_template):
    template = create_template()
    template_pid = run_source(template, "result = loader_pid")
    os.kill(template_pid, signal.SIGKILL)
    wait_until(lambda: has_exited(template_pid))
    assert run_source(template, "result = loader_pid") != template_pid


def test_crash_reports_signal_and_stack(create_template):
    with pytest.raises(ProcessExitedError) as caught:
        run_source(create_template(), "ctypes.string_at(0)")
    error = caught.value.explain("the simulator")
    assert "signal 11" in str(error)
    assert "in string_at" in error.traceback


def test_repeated_sigterm_does_not_interrupt_cleanup(capfd, create_template):
    source = """
def clean_up(name):
    signal.raise_signal(signal.SIGTERM)
    print(name, flush=True)

atexit.register(clean_up, "at exit")
try:
    context = sys._getframe(1).f_locals["context"]
    context.connection.send(None)
    time.sleep(600)
finally:
    clean_up("finally")
"""
    with start_source(create_template(), source) as process:
        process.receive()
        wait_until(
            lambda: subprocess.run(["kill", str(process.pid)], capture_output=True).returncode
        )
    assert capfd.readouterr().out == "finally\nat exit\n"


def test_sigterm_in_callback_from_c_prints_nothing(capfd, create_template):
    source = "ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGTERM))()"
    run_source(create_template(), source)
    assert capfd.readouterr().err == ""


def test_spawned_processes_work_without_fork(create_template, tmp_path):
    Path("sitecustomize.py").write_text("import os\ndel os.fork")
    program = f"""
from rlwire.glue.process.context import RemoteCall
from rlwire.glue.process.runner import Runner

with Runner("executor", ".") as runner:
    template = runner.create_template(RemoteCall("executor:load_source", source=""))
    for _ in range(2):
        process = template.start_process()
        process.call_function(RemoteCall("executor:run_source", source={START_DETACHED!r}))
        print(process.pid, process.receive())
        process.shut_down()
"""
    pids = set(map(int, subprocess.check_output([sys.executable, "-c", program]).split()))
    assert len(pids) == 4
    assert all(map(has_exited, pids))


@pytest.mark.parametrize(
    ("variables", "expected"), [({}, ("1", "1")), ({"OMP_NUM_THREADS": "2"}, ("2", None))]
)
def test_thread_counts_are_limited_unless_user_set_one(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    environment = build_process_environment()
    assert (environment["OMP_NUM_THREADS"], environment.get("MKL_NUM_THREADS")) == expected
