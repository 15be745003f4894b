"""Anonymous shared memory, which is private and is freed when its last mapping is closed."""

import ctypes
import os
import sys
import tempfile

# Conda builds of Python lack this function and these constants, although Linux provides them.
_memfd_create = (
    getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
)
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4


def create_memory(size: int) -> int:
    """Return the file descriptor of `size` bytes of shared memory. On Linux, its size is sealed."""
    if not _memfd_create:
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    import fcntl

    if (descriptor := _memfd_create(b"rlwire", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError("memfd_create failed")
    with open(descriptor, "wb") as memory:
        memory.truncate(size)
        fcntl.fcntl(memory, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
        return os.dup(memory.fileno())


def check_sealed(descriptor: int) -> None:
    """Raise OSError if the peer could shrink the memory, as a read past its end causes SIGBUS."""
    if _memfd_create:
        import fcntl

        if not fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK:
            raise OSError("the shared memory lacks F_SEAL_SHRINK")
