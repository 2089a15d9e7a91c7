"""An e-mail as text, by the standard library."""

import email
import email.policy
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from read_twice.text.decoding import encoding_of
from read_twice.text.formats.html import html_text

HEADERS = ("Subject", "From", "To", "Cc", "Date")
NEXT_IN_A_MAILBOX = re.compile(rb"^From \S+ .*\d\d:\d\d.*\n", re.MULTILINE)
MAX_DEPTH = 8  # of mails that are attached to one another

ReadAttachment = Callable[[str, bytes], str]  # from its name and its bytes to its text


def mail_text(content: bytes, name: str, read_attachment: ReadAttachment) -> str:
    """The headers, the body and the attachments of one e-mail, or of each in a mailbox."""
    mails = NEXT_IN_A_MAILBOX.split(content) if content.startswith(b"From ") else [content]
    try:
        parsed = (email.message_from_bytes(mail, policy=email.policy.default) for mail in mails if mail.strip())
        return "\n\n".join(block for mail in parsed for block in _blocks(mail, name, read_attachment, 0))
    except (LookupError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{name} cannot be read ({error}). Save it as plain text.") from None


def _blocks(mail: Any, name: str, read_attachment: ReadAttachment, depth: int) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise RecursionError(f"its mails are nested more than {MAX_DEPTH} deep")
    yield from (f"{'# ' * (header == 'Subject')}{header}: {mail[header]}" for header in HEADERS if mail[header])
    body = mail.get_body(("plain", "html"))
    if body is not None and not _decoded(body).strip():
        body = mail.get_body(("html", "plain"))
    if body is not None:
        yield (html_text(_decoded(body), name) if body.get_content_subtype() == "html" else _decoded(body)).strip()
    for part in _further_parts(mail, body):
        if part.get_content_type() == "message/rfc822":
            yield from _blocks(part.get_content(), name, read_attachment, depth + 1)
            continue
        label = part.get_filename() or f"unnamed.{part.get_content_subtype()}"
        yield f"## Attachment: {label}"
        is_text = part.get_content_maintype() == "text"
        try:
            yield read_attachment(label, _decoded(part).encode() if is_text else part.get_payload(decode=True) or b"")
        except ValueError:
            warnings.warn(f"{name} has the attachment {label!r}, whose text cannot be read.", stacklevel=2)


def _further_parts(part: Any, body: Any) -> Iterator[Any]:
    """All but the body, its other renderings and pictures."""
    is_a_rendering = part.get_content_subtype() == "alternative"
    if part.get_content_maintype() == "multipart":
        for inner in part.iter_parts():
            if not (is_a_rendering and inner.get_content_maintype() == "text"):
                yield from _further_parts(inner, body)
    elif part is not body and part.get_content_maintype() != "image":
        yield part


def _decoded(part: Any) -> str:
    content = part.get_payload(decode=True) or b""
    return content.decode(encoding_of(content, part.get_content_charset("utf-8")))
