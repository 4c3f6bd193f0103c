import json
from base64 import b64encode

import pytest

from ratatoskr.core.credentials.detector import keys_in, without_keys
from ratatoskr.recording.masking import Masker
from tests.core.credentials.places import IN_FIELDS, IN_HEADERS, IN_OTHER_BODIES, IN_TEXT, PROSE, planted

KEY = "3f9a1c7e5b2d4f608a1b9c3d7e5f2a40"
MASK = "[masked-1]"


def masked(text):
    return Masker().body(text.encode()).decode()


@pytest.mark.parametrize("place", [*IN_FIELDS, *IN_TEXT, *IN_OTHER_BODIES])
def test_a_body_changes_only_where_the_credential_was(place):
    template = (IN_FIELDS | IN_TEXT | IN_OTHER_BODIES)[place]
    for value in [KEY] if place in IN_TEXT else [KEY, "rowanberry"]:
        assert masked(planted(template, value)) == planted(template, MASK)


@pytest.mark.parametrize("place", [*IN_FIELDS, *IN_TEXT])
def test_it_is_found_far_into_a_history(place):
    filler = [{"role": "user", "content": 'a "quoted" \\ word ' * size} for size in (300, 1, 0, 70, 2)]
    template = {"messages": filler, "tools": [{"wrapped": (IN_FIELDS | IN_TEXT)[place]}, *filler]}
    assert masked(planted(template, KEY)) == planted(template, MASK)


@pytest.mark.parametrize(("name", "template"), IN_HEADERS.items())
def test_a_header_changes_only_where_the_credential_was(name, template):
    assert Masker().headers([(name, planted(template, KEY))]) == [(name, planted(template, MASK))]


@pytest.mark.parametrize("prose", PROSE)
def test_prose_and_code_stay(prose):
    for sent in (prose, json.dumps({"content": prose}), json.dumps({"arguments": json.dumps({"text": prose})})):
        assert masked(sent) == sent


def test_a_tools_schema_stays():
    properties = {
        "password": {"type": "string", "description": "Secret", "minLength": 8},
        "apiKeys": {"type": "array", "items": {"type": "string"}, "title": "Keys"},
        "secrets": {
            "anyOf": [{"$ref": "#/$defs/Secret"}, {"type": "null"}],
            "additionalProperties": {"type": "string"},
        },
        "auth": {"type": "object", "properties": {"key": {"enum": ["token", "basic"]}}, "required": ["key", "user"]},
        "headers": {"type": "object", "examples": ["Authorization", "Accept"]},
    }
    sent = json.dumps({"tools": [{"name": "get_token", "properties": properties, "required": ["password", "token"]}]})
    assert masked(sent) == sent


def test_a_password_that_is_a_number_leaves_valid_json():
    assert masked('{"password": 4711, "eos_token": 2}') == f'{{"password": "{MASK}", "eos_token": 2}}'


@pytest.mark.parametrize("key", [f"ek_{KEY}", f"nvapi-{KEY}", f"xoxb-1-{KEY}", f"sk_{KEY}"])
def test_a_shape_is_a_key_to_masking_and_to_printing_alike(key):
    assert masked(f'["use {key}."]') == f'["use {MASK}."]'
    assert [found.value for found in keys_in(f"use {key}.")] == [key]
    assert without_keys(f"use {key}.") == "use [masked]."


@pytest.mark.parametrize(
    "template",
    [
        "https://hooks.example/services/T01234567/B01234567/@",
        "https://tools.example/api/mcp/s/@12345678/mcp",
        "-----BEGIN PRIVATE KEY-----\n@\n@\n-----END PRIVATE KEY-----",
    ],
)
def test_a_key_is_known_by_what_leads_up_to_it(template):
    assert KEY[:24] not in masked(json.dumps({"text": planted(template, KEY[:24])}))


def test_printing_hides_a_known_key_that_was_cut_short():
    assert without_keys(f"no {KEY[:20]}… or {KEY}", [KEY]) == "no [masked]… or [masked]"


@pytest.mark.parametrize(
    "unit", ['{"auth":', '"key",', "?key=", "a@", "://a:b@", "Bearer ", "cookie: a=", "%41key", "\\"]
)
def test_repetitive_bodies_do_not_hang(unit):
    assert masked(f'{{"api_key": "{KEY}", "a": [{unit * 10_000}').startswith(f'{{"api_key": "{MASK}"')


@pytest.mark.parametrize(
    "line",
    [
        "bridge --headers X-API-Key @ https://a.example",
        "bridge --env TREE_TOKEN @ server",
        "curl --proxy-user ann:@",
        "curl --user=ann:@",
        "curl -uann:@",
        "docker run -e TREE_TOKEN python -e DB_PASSWORD=@",
        "agent --no-auth run --max-tokens 9 --api-key @",
    ],
)
def test_a_command_changes_only_where_the_credential_was(line):
    assert Masker().command(planted(line, KEY).split()) == planted(line, MASK).split()


@pytest.mark.parametrize(
    ("line", "key"), [("\x1b[36mapi_key\x1b[0m=\x1b[35m@\x1b[0m", KEY), ("\x1b[1;31m@\x1b[0m", f"sk-{KEY}")]
)
def test_colours_in_a_log_hide_nothing(line, key):
    assert Masker().text(planted(line, key)) == planted(line, MASK)


def test_settings_in_base64_go_only_if_they_hold_a_credential():
    plain, secret = (b64encode(json.dumps({name: KEY}).encode()).decode() for name in ("project", "apiKey"))
    assert Masker().url(f"https://a.example/?a={plain}&b={secret}") == f"https://a.example/?a={plain}&b={MASK}"
