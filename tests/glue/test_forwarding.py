"""The forwarding base classes cover the interfaces, and agree with the protocol."""

import inspect

import pytest

from rlwire.glue.forwarding import ForwardingAgent, ForwardingEnvironment
from rlwire.glue.interfaces import Agent, Environment
from rlwire.glue.protocol.services import AGENT_SERVICE, ENVIRONMENT_SERVICE


def list_optional_methods(interface):
    methods = inspect.getmembers(interface, inspect.isfunction)
    return [name for name, _ in methods if not name.startswith("_") and name != "step"]


@pytest.mark.parametrize(
    ("interface", "base"), [(Agent, ForwardingAgent), (Environment, ForwardingEnvironment)]
)
def test_every_interface_method_is_forwarded(interface, base):
    calls = []

    class RecordingSession(base):
        step = None

        def _forward(self, method_name, **arguments):
            calls.append((method_name, list(arguments.items())))

    for name in list_optional_methods(interface):
        _, *parameters = inspect.signature(getattr(interface, name)).parameters
        getattr(RecordingSession(), name)(*parameters)
        assert calls.pop() == (name, [(parameter, parameter) for parameter in parameters])


@pytest.mark.parametrize(
    ("interface", "service"), [(Agent, AGENT_SERVICE), (Environment, ENVIRONMENT_SERVICE)]
)
def test_every_interface_method_has_request_field(interface, service):
    request_fields = set(service.request.DESCRIPTOR.fields_by_name) - {"open", "step"}
    assert request_fields == set(list_optional_methods(interface)) - {"close"}
