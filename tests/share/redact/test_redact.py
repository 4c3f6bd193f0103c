import gzip
import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr import open_recording
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Chunk, Close, Gap, Header, Log, Note, Request, RequestChunk
from ratatoskr.dialects import facts
from ratatoskr.dialects.profiles.registry import dialects
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.share.redact.copy import Redaction
from ratatoskr.timeline.chooser import chooser_for
from tests.core.credentials.places import IN_FIELDS, IN_TEXT, planted
from tests.share.export.support import asking, command, user
from tests.support import chat, chat_reply, exchange, run, saved, sse, timeline_of

KEY = "sk-" + "Qw7Zr9Lm2Kp4Vb8Nc6Hd3Jf5Tg1"
HEX = "3f9a1c7e5b2d4f608a1b9c3d7e5f2a40"
EMAIL = "sigrún.h@skog.example"
SPEAKERS = [dialect for dialect in dialects() if dialect.speaker]


def redacted(records, *patterns, header=None, same_shape=True, **options):
    header, redaction = header or Header(origin="synthetic"), Redaction(patterns, **options)
    with tempfile.TemporaryDirectory() as folder:
        redaction.run(header, records, chooser_for(header), path := Path(folder, "copy"), force=False)
        with RecordingReader.open(path) as reader:
            header, copied = reader.header, list(one_piece_each(reader.records()))[:-1]
    if same_shape and not options.get("panes"):
        kept = [each for each in records if not (isinstance(each, Note) and each.kind == "key-echoed" and each.data)]
        assert list(map(shape, copied)) == list(map(shape, kept))
    return SimpleNamespace(header=header, records=copied, report=redaction.report, warnings=redaction.warnings)


def one_piece_each(records):
    for record in records:
        if isinstance(record, Chunk):
            yield from (Chunk(p.t, record.stream, p.data, side=record.side) for p in record.pieces())
        else:
            yield record


def shape(record):
    return type(record), record.t, len(record.data if isinstance(record, Chunk) else getattr(record, "body", b""))


def body(copy):
    return b"".join(record.data for record in copy.records if isinstance(record, Chunk))


def everything(copy):
    return msgspec.msgpack.encode([copy.header, copy.records, copy.report, copy.warnings]) + body(copy)


def read(records):
    with timeline_of(records) as timeline:
        return timeline.view(), [(report.code, report.event) for report in Checker(timeline).reports(timeline.last)]


def cut(sequence, size):
    return [sequence[at : at + size] for at in range(0, len(sequence), size)]


def spoken(dialect, said, ascii_only):
    writer = dialect.speaker({"model": "elm"})
    frames = [frame for fact in said for frame in writer.say(fact)]
    texts = [f.data if isinstance(f.data, str) else json.dumps(f.data, ensure_ascii=ascii_only) for f in frames]
    if "event-stream" not in writer.content_type:
        return "".join(f"{text}\n" for text in texts).encode(), writer.content_type
    return b"".join(sse(text, f.name or None) for f, text in zip(frames, texts, strict=True)), writer.content_type


@pytest.mark.parametrize("prose", [False, True])
@pytest.mark.parametrize(("size", "ascii_only"), [(1, True), (7, False)])
@pytest.mark.parametrize("dialect", SPEAKERS, ids=lambda dialect: dialect.name)
def test_in_every_dialect_a_secret_goes_however_it_is_split(dialect, size, ascii_only, prose):
    text, arguments = f"Use {KEY},\n{EMAIL} 🌳", json.dumps({"to": f"a\n{EMAIL}", "n": 3})
    said = [
        *map(facts.Thinking, cut(text, size)),
        *map(facts.Text, cut(text, size)),
        facts.ToolStart("0", "call_1", "mail"),
        *(facts.ToolArguments("0", piece) for piece in cut(arguments, size)),
        facts.ToolEnd("0"),
        facts.ToolResult("0", {"sent": EMAIL}),
        facts.End(),
    ]
    stream, content_type = spoken(dialect, said, ascii_only)
    records = exchange(cut(stream, 97), content_type=content_type, step=10)
    copy = redacted(records, prose=prose)
    ((before,), found_before), ((after,), found_after) = read(records), read(copy.records)
    assert (after.dialect, after.status, after.events) == (before.dialect, before.status, before.events)
    assert (found_after, copy.warnings) == ([pair for pair in found_before if pair[0] != "key-echoed"], [])
    assert [call.name for call in after.tool_calls] == [call.name for call in before.tool_calls]
    assert all(call.arguments["n"] == 3 for call in after.tool_calls)
    assert KEY in repr(before) or EMAIL in repr(before)
    for piece in ("Qw7", "Jf5", "sigr", "skog"):
        assert piece not in repr(after)
        assert piece.encode() not in body(copy)
    assert after.text.startswith("Use red") == (not prose and bool(before.text))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 200))
def test_the_copy_is_the_same_text_for_any_deltas_and_chunks(sizes, chunk_size):
    text, deltas = f"Key {KEY} and {EMAIL}.", []
    while rest := text[sum(map(len, deltas)) :]:
        deltas.append(rest[: sizes[len(deltas) % len(sizes)]])
    (turn,), _ = read(redacted(exchange(cut(b"".join(chat_reply(*deltas)), chunk_size))).records)
    assert turn.text == "Key redacted1xxxxxxxxxxxxxxxxxxxxx and reda×ted2xxxxxxxxxxxx."


def test_it_goes_from_every_kind_of_record_and_the_header():
    in_url = "ann%40skog.example"
    request = json.dumps(asking(user(f"I am {EMAIL}"), {"role": "assistant", "content": KEY})).encode()
    records = [
        Request(
            0, 0, "POST", f"http://127.0.0.1/v1?to={in_url}", [("From", EMAIL.encode().decode("latin-1"))], more=True
        ),
        *(RequestChunk(1, 0, piece, more=True) for piece in cut(request, 9)),
        RequestChunk(2, 0),
        Chunk(3, 0, f': {EMAIL}\nid: {KEY}\nevent: {KEY}\n{EMAIL}\ndata: {{"{EMAIL}": 1}}\n\n'.encode()),
        Note(4, "x", f"for {EMAIL}", data={EMAIL: [KEY, KEY.encode()]}),
        Log(5, f"login {EMAIL}"),
        Gap(6, 0, 10, KEY),
        Chunk(7, 0, f'data: {{"after the gap": "{KEY}'.encode()),
        Close(8, 0, "cut", f"refused {KEY}"),
        Chunk(9, 0, KEY.encode()),
        *exchange([json.dumps({"owner": EMAIL}).encode()], stream=1, role="persona"),
    ]
    copy = redacted(records, header=Header(origin="live", command=["--say", EMAIL], profile_source=f"# {KEY}"))
    assert not copy.header.exact
    for piece in (b"Qw7Z", b"Jf5", b"skog", b"%40"):
        assert piece not in everything(copy)


@pytest.mark.parametrize(
    "events",
    [
        [sse({"chunk": piece, "n": n}) for n, piece in enumerate(cut(KEY, 4))],
        [sse(piece) for piece in cut(KEY, 4)],
        [chat(role="assistant"), *(chat(audio={"transcript": piece}) for piece in cut(KEY, 4))],
        [chat(role="assistant", content=KEY[:9]), chat(content=KEY[9:19])[:-6] + b"\n\n", chat(content=KEY[19:])],
        [chat(role="assistant", content=KEY[:9]), chat(content=KEY[9:]).partition(b'"}')[0]],
        [b"id: %d\n" % n + chat(content=cut(KEY, 10)[n]) for n in (0, 1, 1, 2)],
        [chat(role="assistant", content=f"The key is {KEY} now"[:end]) for end in (7, 15, 24, 33, 41, 45)],
        [sse(json.dumps({"a": KEY}, indent=1))],
        [b'data: {"a": "\\u0073k-' + KEY[3:].encode() + b'"}\n\n'],
        [sse({"a": KEY}), sse({"b": f"cut short: {KEY[:14]}"}, "other")],
    ],
    ids=["unknown", "plain", "unread", "malformed", "torn", "repeated", "cumulative", "lines", "escaped", "prefix"],
)
def test_no_piece_is_left_in_odd_streams_and_their_findings_stay(events):
    copy = redacted(exchange(events))
    assert not [piece for piece in cut(KEY[3:], 3) + cut(KEY[4:-2], 3) if piece.encode() in body(copy)]
    assert copy.warnings == []


def test_tokens_that_spell_the_text_again_are_blanked():
    def event(text):
        token = {"token": text, "bytes": list(text.encode()), "logprob": -0.5}
        logprobs = {"content": [{**token, "top_logprobs": [token]}]}
        choice = {"index": 0, "delta": {"content": text}, "logprobs": logprobs}
        return sse({"object": "chat.completion.chunk", "choices": [choice]})

    copy = redacted(exchange([event(piece) for piece in cut(KEY, 3)]))
    (token,) = json.loads(copy.records[3].data[6:])["choices"][0]["logprobs"]["content"]
    blank = {"token": "xxx", "bytes": [11, 111, 11], "logprob": -0.5}
    assert token == {**blank, "top_logprobs": [blank]}
    copy = redacted(exchange([sse({"response": KEY, "context": [40, 7], "tokens": 2})]))
    assert body(copy).endswith(b'"context": [11, 1], "tokens": 2}\n\n')


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("my password is hunter2.", "hunter2"),
        ("DB_PASSWORD=c0rrect-horse", "c0rrect-horse"),
        ('{"client_secret": "plain words"}', "plain words"),
        ("Authorization: Bearer abc123def456ghi", "abc123def456ghi"),
        ("postgres://app:s3cretpw@db.example/main", "s3cretpw"),
        ("https://a.example/f?x=1&access_token=0123456789abcdef&y=2", "0123456789abcdef"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIEow\nIBAAKC\n-----END", "IBAAKC"),
        ("xoxb-" + "1234567890-abcdefghijklmn", "abcdefghijklmn"),
        ("写信给ann@skog.example吧", "ann@skog.example"),
    ],
)
def test_credentials_are_found_by_shape_and_by_name(text, secret):
    (turn,), _ = read(redacted(exchange(chat_reply(*cut(text, 5)))).records)
    before, _, after = text.partition(secret)
    assert secret not in turn.text
    assert turn.text.startswith(before[:3] if "xox" not in text else "redacted")
    assert turn.text.endswith(after)


@pytest.mark.parametrize(
    "text",
    ["the password is wrong", "max_tokens=100 key: value", '{"token": " internationalisation"}', "task-runner-v2 @ann"],
)
def test_ordinary_text_is_left_alone(text):
    records = exchange(chat_reply(text), headers=[("Authorization", "Bearer [masked-1]")])
    copy = redacted(records)
    assert (copy.records, copy.report) == (records, ["found nothing to replace"])


def test_a_key_of_no_known_shape_is_known_from_the_environment(monkeypatch):
    records = [*exchange([b"bad: quiet-little-words"], status=401), Note(10**6, "key-echoed", stream=0)]
    assert "give it as --pattern" in redacted(records).warnings[0]
    monkeypatch.setenv("TREE_API_KEY", "quiet-little-words")
    copy = redacted(records)
    assert (body(copy), copy.warnings) == (b"bad: redacted1xxxxxxxxx", [])


def test_patterns_keep_json_valid_and_reach_other_mentions():
    records = exchange([sse({"account": 12345678, "pin": "42", "note": "see 12345678, Ann"})])
    copy = redacted(records, r"(?<=see )\d+", r'"pin": "\d+"', r"\bAnn\b", "absent")
    account, pin, note = json.loads(body(copy)[6:]).values()
    assert (account // 10, pin == "42", note[:-2]) == (9999999, False, f"see {account}, x")
    assert copy.warnings == ["pattern 4 matched nothing"]


def test_prose_goes_but_the_markup_behind_a_finding_stays():
    records = exchange(chat_reply("<thi", "nk>\nHmm, Ann is 42\n</think>", " Café \ufffd"), body=asking(user("Who?")))
    copy = redacted(records, prose=True, header=Header(origin="live", command=["ratatoskr", "record", "--say", "Who"]))
    (turn,), found = read(copy.records)
    assert (turn.prompt, turn.text) == ("xxx?", "<think>\nxxx, xxx xx 11\n</think> xxx× \ufffd")
    assert found == read(records)[1] != []
    assert b"Who" not in everything(copy)


def test_under_prose_only_the_apis_own_fields_count_as_structure():
    payload = {"state": "Texas"}
    event = {"type": "tool", "input": payload, "text": json.dumps(payload), "code": "main", "error": {"code": "no_key"}}
    copy = redacted([*exchange([sse(event), b'{\n"error": {\n"message": "Ann"\n}}\n'])], prose=True)
    blank = {"state": "xxxxx"}
    expected = event | {"input": blank, "text": json.dumps(blank), "code": "xxxx"}
    assert body(copy) == sse(expected) + b'{\n"error": {\n"message": "xxx"\n}}\n'


def test_prose_also_goes_from_a_query_and_from_a_note_of_failure():
    records = exchange([sse("a")], url="http://127.0.0.1/s?alt=sse&q=Who%20is+Ann")
    copy = redacted([*records, Note(10**6, "not-sent", "“Who” was not sent", "error", data="Who")], prose=True)
    assert copy.records[0].url == "http://127.0.0.1/s?alt=sse&q=xxx%20xx+xxx"
    assert b"Who" not in everything(copy)


def test_a_changed_finding_is_reported():
    warnings = redacted(exchange(chat_reply("<think>\nsome long reasoning\n</think>")), "think").warnings
    assert warnings == ["`check` no longer finds think-tags in turn 0 in the copy"]


def test_a_dropped_pane_is_gone_and_still_teaches_its_secrets():
    records = [
        *exchange([b'{"password": "rowan-berry"}'], role="persona"),
        *exchange([b'{"mood": "glum"}'], stream=1, role="affect"),
        *exchange(chat_reply("rowan-", "berry"), stream=2),
        Log(10**6, "private"),
    ]
    copy = redacted(records, panes=["persona", "log"])
    assert not any(word in everything(copy) for word in (b"rowan", b"glum", b"private"))
    assert [record.channel for record in copy.records if isinstance(record, Note)] == ["persona", "affect", "log"]
    with pytest.raises(RatatoskrError, match="no pane turn"):
        redacted(records, panes=["turn"])


def test_what_cannot_be_searched_is_zeroed():
    packed = gzip.compress(KEY.encode())
    request = Request(0, 0, "POST", "http://127.0.0.1/", [("Content-Encoding", "lz4")], packed)
    copy = redacted([request, Chunk(1, 0, packed, undecoded=True), Close(2, 0, "complete")])
    assert copy.records[0].body == body(copy) == bytes(len(packed))
    assert copy.report == ["zeroed 2 bodies that could not be decoded or passed 64 MiB"]


@pytest.mark.parametrize("stored", [bytes, gzip.compress], ids=["decoded", "as an earlier import left it"])
def test_a_request_that_was_sent_compressed_stays_readable(stored):
    sent = stored(json.dumps(asking(user(f"Ask {EMAIL} now"))).encode())
    records = exchange(chat_reply("Oak"), headers=[("Content-Encoding", "gzip")])
    records[0].body = sent
    (turn,), _ = read(redacted(records, same_shape=False).records)
    assert turn.prompt == "Ask reda×ted1xxxxxxxxxxxx now"


@pytest.mark.parametrize("place", [*IN_FIELDS, *IN_TEXT])
def test_what_masking_finds_goes_from_an_unmasked_request_and_from_replies(place):
    sent = planted((IN_FIELDS | IN_TEXT)[place], HEX)
    assert HEX.encode() not in everything(
        redacted([Request(0, 0, "POST", "http://h/", [], sent.encode())], same_shape=False)
    )
    events = [sse(planted((IN_FIELDS | IN_TEXT)[place], f"{number:02}{HEX}")) for number in range(10)]
    assert HEX.encode() not in body(redacted(exchange(events)))


@pytest.mark.parametrize("data", [{"offset": 15, "size": 32}, None], ids=["placed", "from the first release"])
def test_a_key_that_the_recorder_saw_echoed_goes(data):
    records = exchange([f'{{"error": "who {HEX}?", "id": "{HEX[::-1]}"}}'.encode()], status=401)
    copy = redacted([*records, Note(10**6, "key-echoed", stream=0, data=data)])
    assert (json.loads(body(copy)), copy.warnings) == ({"error": f"who {'redacted1':x<32}?", "id": HEX[::-1]}, [])


def test_what_may_be_a_key_in_a_reply_is_pointed_out():
    (warning,) = redacted(exchange(chat_reply("It is ", *cut(HEX, 3)))).warnings
    assert warning.startswith("turn 0 still holds 3f9a…")


@pytest.mark.parametrize("prose", [False, True])
@pytest.mark.parametrize(
    "speak",
    [lambda n, piece: chat(content=piece), lambda n, piece: b"id: %d\n" % n + sse({"n": n, "t": piece})],
    ids=["chat", "unknown"],
)
def test_a_long_turn_is_read_in_windows_that_lose_nothing_between_them(monkeypatch, speak, prose):
    monkeypatch.setattr("ratatoskr.share.redact.records._WINDOW_ITEMS", 160)
    text = (
        "rowan-berry7 "
        + "".join(f"to ann{n}@skog.example or {KEY}{n:02} " for n in range(40))
        + "password=rowan-berry7"
    )
    pieces = cut(text, 3)
    copy = redacted(exchange([speak(n, piece) for n, piece in enumerate(pieces)]), prose=prose)
    said = "".join(re.findall(r'"(?:content|t)": ?"([^"]*)"', body(copy).decode()))
    assert (len(said), said.count(" or ")) == (len(text), 0 if prose else 40)
    assert not re.search("rowan|berry|ann|skog|ample|Qw7|Tg1", said)


def test_a_secret_in_a_field_that_never_changes_goes_from_every_event():
    copy = redacted(exchange([sse({"user": EMAIL, "n": n, "pin": "42"}) for n in range(30)]), r'"pin": "\d+"')
    assert (b"skog" in body(copy), b'"42"' in body(copy)) == (False, False)
    assert b"skog" not in body(redacted(exchange([sse({"user": EMAIL, "n": n}) for n in range(30)])))


def test_an_event_past_the_limit_is_blanked_and_never_read_whole():
    flood = [b'data: {"a": "' + KEY.encode(), *[b"y" * 2**20] * 65, b'"}\n\n']
    copy = redacted(exchange([sse("oak"), *flood, sse(EMAIL)]), same_shape=False)
    before, flooded, after, _ = body(copy).split(b"\n\n")
    assert (before, flooded.rstrip(b"x"), after[:10]) == (b"data: oak", b"data:", b"data: reda")
    assert copy.report[-1].startswith("blanked 1 event of over 64 MiB")


@pytest.mark.parametrize("events", [chat_reply(*cut(KEY, 4)), [b": " + KEY.encode() + b"\n"]], ids=["text", "bytes"])
def test_a_copy_that_still_holds_a_secret_is_not_written(tmp_path, monkeypatch, events):
    monkeypatch.setattr("ratatoskr.share.redact.views.Utf8Text.put", lambda self, at, new: None)
    with pytest.raises(RatatoskrError, match="no copy was written") as refusal:
        command("redact", saved(tmp_path / "in.sse.zst", exchange(events)), "-o", tmp_path / "out.sse.zst")
    assert KEY[:6] not in str(refusal.value)
    assert not (tmp_path / "out.sse.zst").exists()


def test_the_command_reports_hints_and_leaves_the_original(tmp_path):
    source = saved(tmp_path / "in.sse.zst", exchange(chat_reply(KEY, " ", EMAIL), body=asking(user(EMAIL))))
    before = source.read_bytes()
    printed = command("redact", source, "-o", tmp_path / "out.sse.zst").stdout
    assert printed.splitlines()[:3] == [
        "replaced 2 values:",
        "  key             sk-Q… (30 characters)     now redacted1xxx…",
        "  e-mail address  sigr… (21 characters)     now reda×ted2xxx…",
    ]
    assert source.read_bytes() == before
    with RecordingReader.open(tmp_path / "out.sse.zst") as reader:
        assert not reader.header.exact
    with pytest.raises(RatatoskrError, match="not a regular expression"):
        command("redact", source, "-o", tmp_path / "other.sse.zst", "--pattern", "(")


@pytest.mark.parametrize("name", ["clean.har", "bug.html", "-"])
def test_the_copy_is_not_given_a_name_that_promises_another_format(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RatatoskrError, match=r"pass -o OUT\.sse\.zst"):
        command("redact", saved(tmp_path / "in.sse.zst", exchange(chat_reply("Oak"))), "-o", name)
    assert not (tmp_path / name).exists()


def test_the_prose_flag_blanks_the_prompt_and_the_reply(tmp_path):
    source = saved(tmp_path / "in.sse.zst", exchange(chat_reply("Oak ", "no. 7"), body=asking(user("Which tree?"))))
    done = run("redact", source, "-o", copy := tmp_path / "out.sse.zst", "--prose")
    assert done.returncode == 0
    assert done.stdout.startswith(b"replaced all prose")
    with open_recording(copy) as recording:
        assert [(t.prompt, t.text, t.status) for t in recording.turns()] == [("xxxxx xxxx?", "xxx xx. 1", "done")]
