"""Signatures that identify what this user's rlwire wrote, with a key that stays on the machine."""

import functools
import hmac
import logging
import secrets
import tempfile
from pathlib import Path

import platformdirs
from filelock import FileLock


def sign(message: bytes) -> str:
    """Return the signature of `message`, as hexadecimal text."""
    secret = _load_secret(platformdirs.user_state_path("rlwire", appauthor=False) / "signing-key")
    return hmac.new(secret, message, "sha256").hexdigest()


def is_signed(message: bytes, signature: str) -> bool:
    """Return whether this user's key made `signature` for `message`."""
    return hmac.compare_digest(sign(message).encode(), signature.encode())


@functools.cache
def _load_secret(path: Path) -> bytes:
    """Read or create the key. If it cannot be stored, it lasts only as long as this process."""
    secret = secrets.token_bytes(32)
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    # Only its owner can read a temporary file.
                    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                        file.write(secret)
                    Path(file.name).replace(path)
        return path.read_bytes() or secret
    except OSError as error:
        logging.getLogger("rlwire").warning(
            "cannot store the signing key %s: %s. Later processes will not trust the results and "
            "snapshots of this one. Set XDG_STATE_HOME to a writable directory.",
            path,
            error.strerror,
        )
        return secret
