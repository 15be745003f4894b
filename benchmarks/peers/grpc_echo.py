"""One gRPC stream that echoes 50 bytes between two processes. Prints round trips per second.

usage: grpc_echo.py SECONDS
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from rlwire.glue.transport.grpc.raw_streams import ClientCall, serve
from rlwire.glue.transport.local.session import serve_requests


def echo_requests(requests, context):
    """Respond to each request with its own bytes."""
    return serve(lambda stream: serve_requests(stream, lambda data: [data]), requests, context)


os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
if sys.argv[1] == "serve":
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo_requests)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("x", methods)]
    )
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    server.wait_for_termination()

server_process = subprocess.Popen(
    [sys.executable, __file__, "serve"], stdout=subprocess.PIPE, text=True
)
try:
    options = [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
    channel = grpc.insecure_channel(f"127.0.0.1:{int(server_process.stdout.readline())}", options)
    call = ClientCall(channel, "/x/Echo", None)
    round_trip_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < float(sys.argv[1]):
        call.start(bytes(50), last=False)
        round_trip_count += call.wait_for_response() is not None
    print(round(round_trip_count / (time.perf_counter() - start_time)))
    call.cancel()
    call.wait_for_status()
finally:
    server_process.terminate()
