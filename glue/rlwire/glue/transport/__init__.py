"""Message transport between processes: addresses, channels, timeouts and sockets."""
