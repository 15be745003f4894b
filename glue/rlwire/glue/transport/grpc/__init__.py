"""The gRPC transport. No module outside this package imports gRPC."""

import os

# gRPC core would also log the failures that rlwire reports as errors.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Older versions acknowledge a server's pings on an idle connection only at this interval. With the
# default of 5 s, a server with a short --client-timeout would disconnect a live client.
os.environ.setdefault("GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS", "250")
