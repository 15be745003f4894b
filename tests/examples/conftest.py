import fcntl
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT, RunningServer

EXAMPLES = ROOT / "examples"
# For each language: executables, pkg-config files and absolute paths.
REQUIREMENTS = {
    "javascript": ["node", "npm"],
    "cpp": ["make", "g++", "pkg-config", "protoc", "grpc_cpp_plugin", "grpc++.pc"],
    "go": [
        *("make", "go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc"),
        "/usr/share/gocode/src/google.golang.org/grpc",
    ],
    "java": ["make", "javac", "protoc", "grpc_java_plugin", "/usr/share/java/grpc-netty.jar"],
    "r": ["Rscript", "/usr/lib/R/site-library/jsonlite"],
    "octave": ["octave-cli"],
    "lua": ["lua5.4", "/usr/share/lua/5.4/dkjson.lua", "/usr/share/lua/5.4/socket.lua"],
}
INTERPRETERS = {
    "javascript": ["node"],
    "r": ["Rscript"],
    "octave": ["octave-cli", "-q"],
    "lua": ["lua5.4"],
}


def _is_installed(requirement):
    if requirement.endswith(".pc"):
        command = ["pkg-config", "--exists", requirement.removesuffix(".pc")]
        return subprocess.run(command).returncode == 0
    if requirement.startswith("/"):
        return Path(requirement).exists()
    return shutil.which(requirement) is not None


def _require_toolchain(language):
    for requirement in REQUIREMENTS[language]:
        if not _is_installed(requirement):
            message = f"the {language} toolchain lacks {requirement}"
            if os.environ.get("RLWIRE_REQUIRE_TOOLCHAINS") == "1":
                pytest.fail(message)
            pytest.skip(message)


@functools.cache
def build_examples(language):
    _require_toolchain(language)
    if language in ("r", "octave", "lua"):
        return
    directory = EXAMPLES / language
    (directory / "build").mkdir(exist_ok=True)
    with (directory / "build/lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests may run in several processes.
        if language != "javascript":
            command = ["make", "-j2", "OPTIMIZE=-O0"]
        elif (directory / "node_modules/rlwire").exists():
            return
        else:
            command = ["npm", "install", "--no-package-lock", "--no-audit", "--no-fund"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="session")
def get_example_command():
    """get_example_command("cpp/agent") builds that example and returns its command, or skips."""

    def get_command(name):
        language, program = name.split("/")
        build_examples(language)
        if language in INTERPRETERS:
            return [*INTERPRETERS[language], str(EXAMPLES / name)]
        if language == "java":
            return ["java", "-jar", str(EXAMPLES / "java/build/agent.jar")]
        return [str(EXAMPLES / language / "build" / program)]

    return get_command


@pytest.fixture(scope="session")
def get_example_address(get_example_command, tmp_path_factory):
    """get_example_address("cpp/agent") is the address of that server, which all tests share."""
    servers = {}

    def get_address(name):
        if name not in servers:
            log = tmp_path_factory.mktemp("logs") / "server.log"
            servers[name] = RunningServer(get_example_command(name), log)
        return servers[name].address

    yield get_address
    for server in servers.values():
        server.stop()
