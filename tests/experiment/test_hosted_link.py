"""The hosted link, on which the environment's server runs a built-in agent."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from rlwire.analysis.summary import format_summary
from rlwire.experiment import IncompleteError, resume
from rlwire.glue.errors import LimitError, OptionError, UnsupportedError
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun
from rlwire.glue.protocol import direct, run_codec
from rlwire.glue.protocol.remote import RemoteEnvironmentFactory
from rlwire.glue.protocol.services import RUN_METHOD
from rlwire.glue.transport.address import Address, ClientOptions
from rlwire.v1.run_pb2 import RunRequest
from support import assert_same_rows, get_case_spec
from support.network import make_certificate
from support.tcp_proxy import TcpProxy

SHORT = {"runs": 3, "episodes": 4, "max_steps": 300}
ALL_OUTPUTS = {"evaluate": 2, "evaluate_every": 2, "save_agents": True, "record": True}
FAULTY_SOURCE = """
import os, signal, time
from support.cases import Walk

class Env(Walk):
    def __init__(self, fault=""):
        self.fault = fault

    def step(self, action):
        if self.fault == "raise":
            raise RuntimeError("the solver failed")
        if self.fault == "crash":
            os.abort()
        if self.fault == "hang":
            time.sleep(60)
        if self.fault == "kill" and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)
"""


@pytest.fixture
def distant_address(shared):
    with closing(TcpProxy(shared("env", "mountain-car"), round_trip=0.02)) as proxy:
        yield proxy.address


def start_hosted_call(address, agent="sarsa", run_count=1, token="", **plan_fields):
    """Yield the responses to a request that no controller has checked."""
    runs = [PlannedRun.from_seed(0, index) for index in range(run_count)]
    plan = Plan(runs, **{"budget": Budget(steps=5)} | plan_fields)
    request = RunRequest(hosted_agent=agent, plan=run_codec.encode_plan(plan))
    with RemoteEnvironmentFactory(Address.parse(address), ClientOptions(token=token)) as host:
        yield from host.connection.stream(RUN_METHOD, request.SerializeToString())


@pytest.mark.parametrize("environment", ["mountain-car", "gym:CartPole-v1"])
def test_all_outputs_equal_those_of_one_process(run, shared, environment):
    local = run("sarsa", environment, **SHORT, **ALL_OUTPUTS)
    hosted = run("sarsa", shared("env", environment), link="hosted", **SHORT, **ALL_OUTPUTS)
    assert hosted.configs[0].link == "hosted"
    assert_same_rows(hosted, local)
    assert hosted.state(2) == local.state(2)
    np.testing.assert_array_equal(hosted.transitions(2), local.transitions(2))


def test_loaded_agents_train_as_in_one_process(run, shared):
    flags = SHORT | {"load": run("sarsa", "mountain-car", save_agents=True, **SHORT).folder}
    hosted = run("sarsa", shared("env", "mountain-car"), link="hosted", **flags)
    assert_same_rows(hosted, run("sarsa", "mountain-car", **flags))


@pytest.mark.parametrize("later_link", ["hosted", "in-process"])
def test_hosted_snapshots_resume_on_either_link(run, shared, caplog, later_link):
    flags = SHORT | {"snapshot_seconds": 1e-6}
    first = run("sarsa", shared("env", "mountain-car"), link="hosted", **flags)
    assert len(list(first.folder.glob("snapshots/*/*"))) == 3
    extended = resume(first.folder, episodes=6, link=later_link, picture=False)
    assert "from the seed" not in caplog.text
    assert_same_rows(extended, run("sarsa", "mountain-car", **SHORT | {"episodes": 6}))


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_distant_server_hosts_by_default(run, shared, transport):
    with closing(TcpProxy(shared("env", "mountain-car"), round_trip=0.02)) as proxy:
        results = run("sarsa", proxy.address, runs=1, steps=20_000, transport=transport)
    assert results.configs[0].link == "hosted"
    assert proxy.request_count < 200  # A round trip for each step would make it 20,000.
    assert "hosted link: the agent ran in the environment's server" in format_summary(results)


def test_near_server_does_not_host_by_default(run, shared):
    results = run("sarsa", shared("env", "mountain-car"), runs=1, steps=5, transport="grpc")
    assert results.configs[0].link == "in-process"
    assert "the environment ran in a server, reached over gRPC\n" in format_summary(results)


def test_tls_server_hosts_and_is_described_plainly(run, serve, tmp_path):
    certificate, key = make_certificate(tmp_path, "server")
    server = serve("env", "acrobot", "--tls-cert", certificate, "--tls-key", key, "--insecure")
    flags = {"runs": 1, "steps": 5, "tls_ca": certificate, "transport": "grpc"}
    summary = format_summary(run("random", server.address, **flags))
    assert "the environment ran in a server, reached over gRPC with TLS" in summary
    with closing(TcpProxy(server.address.removeprefix("tls:"), round_trip=0.02)) as proxy:
        assert run("random", f"tls:{proxy.address}", **flags).configs[0].link == "hosted"


def test_user_basis_stays_on_client(run, distant_address):
    Path("basis.py").write_text("def features(observation):\n    return [1.0, *observation]\n")
    flags = {"runs": 1, "steps": 5, "agent_options": {"basis": "basis.py:features"}}
    assert run("sarsa", distant_address, in_process=True, **flags).configs[0].link == "in-process"
    with pytest.raises(OptionError, match="a built-in agent with no code in its options"):
        run("sarsa", distant_address, link="hosted", in_process=True, **flags)


def test_other_version_does_not_host(run, distant_address, monkeypatch):
    monkeypatch.setattr(direct, "__version__", "99.0")
    assert run("random", distant_address, runs=1, steps=5).configs[0].link == "in-process"
    with pytest.raises(OptionError, match=r"runs rlwire .*, expected 99\.0"):
        run("random", distant_address, link="hosted")


def test_operator_can_turn_hosting_off(run, serve):
    address = serve("env", "acrobot", "--no-hosting").address
    with closing(TcpProxy(address, round_trip=0.02)) as proxy:
        assert run("random", proxy.address, runs=1, steps=5).configs[0].link == "in-process"
    with pytest.raises(OptionError, match="without --no-hosting"):
        run("random", address, link="hosted")
    with pytest.raises(UnsupportedError, match="does not host agents"):
        list(start_hosted_call(address))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"agent": "agent.py:Agent"}, "there is no agent named"),
        ({"agent_options": {"basis": "basis.py:features"}}, "names code"),
        ({"environment_options": {"start": "start.py:f"}}, "names code"),
    ],
)
def test_request_cannot_name_code(shared, fields, cause):
    with pytest.raises(OptionError, match=cause):
        list(start_hosted_call(shared("env", "mountain-car"), **fields))


def test_wrong_token_is_refused_and_logged(serve):
    server = serve("env", "acrobot", env={"RLWIRE_TOKEN": "right-token"})
    with pytest.raises(OptionError, match="token is missing or wrong"):
        list(start_hosted_call(server.address, token="other-token"))
    assert list(start_hosted_call(server.address, "random", token="right-token"))
    log = server.log.read_text()
    assert log.count("refused a call from ipv4:127.0.0.1:") == 1
    assert "-token" not in log


def test_memory_limit_counts_the_agent(serve):
    address = serve("env", "acrobot", "--max-memory", 20).address
    assert list(start_hosted_call(address, "random", run_count=200))
    with pytest.raises(LimitError, match="may use 20 MiB"):
        list(start_hosted_call(address, run_count=200, agent_options={"order": "7"}))


def test_session_limit_counts_the_evaluation_instance(serve):
    address = serve("env", "acrobot", "--max-sessions", 2).address
    fields = {"budget": Budget(steps=10**12), "evaluation_episodes": 1, "evaluate_every": 1}
    with closing(start_hosted_call(address, "random", **fields)) as responses:
        next(responses)
        with pytest.raises(LimitError, match="holds 2 sessions"):
            list(start_hosted_call(address, "random"))


@pytest.mark.slow
def test_faults_of_served_code_cost_only_their_run(run, serve, tmp_path):
    Path("faulty.py").write_text(FAULTY_SOURCE)
    variables = {"PYTHONPATH": str(Path(__file__).parents[1])}
    server = serve("env", "faulty.py:Env", "--allow", "fault", env=variables, cwd=tmp_path)
    flags = {"runs": 1, "episodes": 2}

    def run_with_fault(fault, **overrides):
        options = {"fault": fault}
        return run(
            "random", server.address, link="hosted", env_options=options, **flags, **overrides
        )

    expected = run("random", get_case_spec("Walk"), in_process=True, **flags)
    assert_same_rows(run_with_fault("kill"), expected)
    for fault, cause, overrides in (
        ("raise", "the solver failed", {}),
        ("crash", "signal 6", {}),
        ("hang", "did not respond within 2 s. If", {"timeout": 2}),
    ):
        with pytest.raises(IncompleteError, match=cause) as failure:
            run_with_fault(fault, **overrides)
        assert failure.value.results.runs["outcome"].tolist() == ["failed"]
