"""Finds the PTX that a cubin was compiled from."""

import ctypes
import hashlib
import os
import struct
from pathlib import Path

from tests.support.cudamock import CACHE


def _image_bytes(header: bytes) -> int:
    """The length of an ELF file, which ends with its two tables."""
    if header[:4] != b"\x7fELF":
        raise NotImplementedError("only cubins can be loaded")
    programs, sections, *sizes = struct.unpack_from("<QQ6xHHHH", header, 32)
    return max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])


def _ptx_path(cubin: bytes) -> Path:
    return CACHE / "ptx" / hashlib.sha256(cubin[: _image_bytes(cubin)]).hexdigest()


def remember(cubin: bytes, ptx: str) -> None:
    path = _ptx_path(cubin)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_suffix(f".{os.getpid()}")
    scratch.write_text(ptx.rstrip("\0"))
    scratch.replace(path)


def ptx_of(cubin: bytes) -> str:
    if not _ptx_path(cubin).exists():
        raise LookupError("this cubin was not compiled under the mock: empty the cache it is from")
    return _ptx_path(cubin).read_text()


def ptx_of_image(address: int) -> str:
    return ptx_of(ctypes.string_at(address, _image_bytes(ctypes.string_at(address, 64))))


def ptx_of_file(path: str) -> str:
    return ptx_of(Path(path).read_bytes())
