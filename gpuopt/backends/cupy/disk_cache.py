"""Keeps compiled kernels between processes. Whatever goes wrong here costs only a compilation."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path | None:
    """None for a user without a home, which is not ours to create."""
    if chosen := os.environ.get("GPUOPT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    if os.path.isabs(shared := os.environ.get("XDG_CACHE_HOME", "")):  # XDG ignores relative ones.
        return Path(shared, "gpuopt")
    home = os.path.expanduser("~")
    return Path(home, ".cache", "gpuopt") if os.path.isdir(home) else None


def _path(key: str) -> Path | None:
    parent = folder()
    return parent / f"{hashlib.sha256(key.encode()).hexdigest()}.nvrtc" if parent else None


def _checksum(key: str, payload: bytes) -> bytes:
    """It covers the key too, so that no entry passes for another."""
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    """None if the entry is missing, damaged, or another user's: it is code that we would run."""
    if (path := _path(key)) is None:
        return None
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Ranks need no lock: each renames a whole file into place, and any one of them will do."""
    if (path := _path(key)) is None:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Only its owner can read such a file. Leaving the block deletes it, unless it has moved.
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial") as file:
            file.write(_checksum(key, payload) + payload)
            file.flush()
            os.replace(file.name, path)
