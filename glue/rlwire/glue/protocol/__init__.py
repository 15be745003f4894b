"""The rlwire.v1 protocol over any channel: codecs, client proxies and server handlers."""
