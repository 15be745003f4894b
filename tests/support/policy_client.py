"""Calls PolicyService with JSON, as grpcurl does."""

from contextlib import contextmanager

import grpc
from google.protobuf import json_format

from rlwire.agents.frozen.server import PolicyServer
from rlwire.glue.transport.address import Address, ServerOptions
from rlwire.v1 import policy_pb2, policy_pb2_grpc

CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0)]


@contextmanager
def open_policy_server(agent, **options):
    """Serve `agent` from this process, and yield a channel to it."""
    with (
        PolicyServer(agent, ServerOptions(Address.parse("127.0.0.1:0"), **options)) as server,
        grpc.insecure_channel(server.address.target, CHANNEL_OPTIONS) as channel,
    ):
        yield channel


def call_act(channel, metadata=(), **fields):
    request = json_format.ParseDict(fields, policy_pb2.PolicyServiceActRequest())
    response = policy_pb2_grpc.PolicyServiceStub(channel).Act(request, 60, metadata)
    return json_format.MessageToDict(response)
