import httpx
import pytest

from ratatoskr.client.transport import describe_refusal

PAGE = b"<!DOCTYPE html>\n<html><head><style>p {}</style></head><body>\n<p>Cannot POST /a&amp;b</p></body></html>"


@pytest.mark.parametrize(
    ("content_type", "body", "said"),
    [
        ("text/html; charset=utf-8", PAGE, "Cannot POST /a&b"),
        ("text/html", b"no room <r1>", "no room <r1>"),
        ("text/plain", b"<r1> is no room", "<r1> is no room"),
    ],
)
def test_an_error_page_is_quoted_without_its_markup(content_type, body, said):
    response = httpx.Response(404, headers={"content-type": content_type})
    assert describe_refusal(response, body) == f"HTTP 404 Not Found: {said}"
