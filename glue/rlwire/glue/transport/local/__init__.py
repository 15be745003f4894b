"""The local channel: shared memory between two rlwire processes on one machine."""
