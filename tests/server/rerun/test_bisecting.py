"""`bisect` and `--live-from` on a run that has tools' requests between a model's turns."""

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.server.rerun.bisecting import Bisection
from ratatoskr.server.rerun.replaying import with_dependent_turns
from tests.server.rerun.rig import CHATS, app, model_server, record, rerunner

ORDER_FIRST = """
import sys, urllib.request
urllib.request.urlopen(sys.argv.pop(1), b'{"messages": [{"content": "order"}]}').read()
"""


def test_only_a_models_turns_are_tried_and_no_order_is_placed_twice(model):
    with model_server() as shop:
        command = app(ORDER_FIRST + CHATS, f"http://127.0.0.1:{shop.server_port}/orders", "a,b")
        model.answers = {"a": "wrong"}
        path, said = record(command), []
        model.answers = {}
        with rerunner(path, command) as runner:
            assert Bisection(runner, 1, None, said.append).run().turn == 1
    assert shop.asked == ["order"] and said[0].startswith("bisecting 2 turns")


def test_a_command_that_has_changed_is_not_bisected(model):
    path = record(app(CHATS, "a,b"))
    with rerunner(path, app(CHATS, "a,x")) as runner, pytest.raises(RatatoskrError, match="does not follow"):
        Bisection(runner, 1, None, lambda line: None).run()


def test_a_tools_request_cannot_be_sent_live_unchanged(model):
    source = "import sys, urllib.request as u\ntry: u.urlopen(sys.argv[1])\nexcept OSError: pass"
    with model_server() as shop:
        command = app(source, f"http://127.0.0.1:{shop.server_port}/stock")
        with rerunner(record(command), command) as runner:
            with pytest.raises(RatatoskrError, match="is a tool's"):
                with_dependent_turns(runner.timeline.turns[0], runner.timeline)
            with pytest.raises(RatatoskrError, match="no reply from a model"):
                Bisection(runner, 1, None, lambda line: None)
