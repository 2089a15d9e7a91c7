"""Opens the ZIP archives that office files and e-books are, within limits."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from read_twice.support.checks import require
from read_twice.support.dependencies import needs

OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # of the container in which Office keeps an encrypted file, or one of its old kinds
MAX_UNPACKED = 2**28  # bytes
MAX_PARTS = 20_000
DAMAGE = (  # what the libraries raise for it
    zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, ValueError, TypeError, AttributeError, RuntimeError,
    EOFError, OSError,
)  # fmt: skip


@contextmanager
def opened_archive(content: bytes, name: str) -> Iterator[zipfile.ZipFile]:
    """A failure inside the block names the file. `zipfile` unpacks no more of a part than its declared size."""
    require(
        not content.startswith(OLE_SIGNATURE),
        f"{name} is encrypted, or is of an old kind. Open it, and save a copy in today's format without a password.",
    )
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            parts = archive.infolist()
            require(len(parts) <= MAX_PARTS, f"it has over {MAX_PARTS:,} parts")
            require(sum(part.file_size for part in parts) <= MAX_UNPACKED, f"it holds over {MAX_UNPACKED >> 20} MiB")
            yield archive
    except DAMAGE as error:
        raise ValueError(
            f"{name} cannot be read ({error}). If it is damaged, copy it again; otherwise split it, or save it as text."
        ) from None


def xml_tree(xml: bytes) -> Any:
    etree = needs("lxml.etree", "documents")
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False, no_network=True))
