"""The one detector of secrets. The recorder masks what it finds, and `redact` overwrites it.

Theory of operation
-------------------
Every search takes a text and yields a `Credential` for each secret: its span in that text, and its decoded value.
Nothing is parsed and written out again, so the caller can replace the span and leave every other byte alone, even in
JSON that is malformed or cut short. There are five kinds of evidence:

1. Its shape. `sk-` and twenty more characters is a key wherever it stands (`shapes.py`).
2. The name beside it, as in `api_key=...` or an `Authorization` header. `names.py` judges names and values, and
   `assignments.py` finds the pairs in free text.
3. Its place in JSON, such as any value of an `apiKeys` object (`documents.py`).
4. Its place in a well-known command or file, such as `mysql -p...` or `.netrc` (`formats.py`), or in a table
   (`tables.py`).
5. It was seen before. A key from a header is also found where a reply repeats it (`known.py`).

`text.py` runs the searches of free text. `requests.py` picks the searches that suit each part of a request. A prompt
may hold JSON that holds a URL, so it decodes one layer of escapes at a time, and `found.py` maps the spans back to the
outer text. `encoded.py` does the same for base64 and hex.

A false alarm costs little in a log line, but it would spoil a prompt. So a search of free text takes a `Strictness`,
which says how much a named value must look like a real secret.

For speed, one pass looks for short hints such as "key" and "token", and regular expressions run only where a hint is.
`history.py` cuts from a request what was searched in an earlier one.
`detector.py` has the few functions for code that only prints or compares text. `stand_ins.py` makes up the keys that a
rerun gives its program.
"""
