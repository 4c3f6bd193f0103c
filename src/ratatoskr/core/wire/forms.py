"""The text fields of a form, URL-encoded or multipart."""

from email.parser import BytesParser
from email.policy import HTTP
from urllib.parse import parse_qsl


def form_fields(body: bytes) -> dict[str, str]:
    if not body.startswith(b"--"):
        return dict(parse_qsl(body.decode("utf-8", "replace")))
    boundary = body[2:200].splitlines()[0]
    message = BytesParser(policy=HTTP).parsebytes(
        b'Content-Type: multipart/mixed; boundary="%b"\r\n\r\n' % boundary + body
    )
    return {
        str(part.get_param("name", header="content-disposition")): data.decode("utf-8", "replace")
        for part in message.walk()
        if not part.get_filename() and isinstance(data := part.get_payload(decode=True), bytes)
    }
