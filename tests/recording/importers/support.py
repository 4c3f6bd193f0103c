import io
import json

from ratatoskr.core.records import Close, Note, Request, Response
from ratatoskr.recording.importers.sources import open_bytes
from tests.recording.support import body

STREAM = 'data: {"word":"ekorn 🐿"}\n\ndata: [DONE]\n\n'.encode()
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


class Imported:
    def __init__(self, saved):
        with open_bytes(io.BytesIO(saved if isinstance(saved, bytes) else json.dumps(saved).encode()), "f") as reader:
            self.header, self.records = reader.header, list(reader.records())
        self.body = body(self.records)
        self.requests, self.responses, self.closes, self.notes = (
            [record for record in self.records if isinstance(record, kind)] for kind in (Request, Response, Close, Note)
        )
        self.warning = "\n".join(note.text for note in self.notes if note.level == "warning")
