"""Address parsing."""

import pytest

from rlwire.glue.errors import OptionError
from rlwire.glue.transport.address import Address


@pytest.mark.parametrize(
    ("text", "expected_text", "is_local"),
    [
        ("5001", "127.0.0.1:5001", True),
        (":5001", "127.0.0.1:5001", True),
        ("localhost:1", "localhost:1", True),
        ("[::1]:1", "[::1]:1", True),
        ("unix:///run/a.sock", "unix:/run/a.sock", True),
        ("0.0.0.0:1", "0.0.0.0:1", False),
        ("tls:localhost.example:1", "tls:localhost.example:1", False),
    ],
)
def test_parse_normalizes_address(text, expected_text, is_local):
    address = Address.parse(text)
    assert str(address) == expected_text
    assert address.local == is_local


@pytest.mark.parametrize("text", ["", "host", "host:", "host:65536", "http://host:1", "unix:"])
def test_parse_rejects_invalid_address(text):
    with pytest.raises(OptionError):
        Address.parse(text)


def test_parse_rejects_long_socket_path():
    with pytest.raises(OptionError, match=r"has \d+ bytes, expected at most 10\d"):
        Address.parse("unix:" + "x" * 120)
