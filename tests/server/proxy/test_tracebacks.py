from pathlib import Path

import pytest

from ratatoskr.server.proxy.tracebacks import exception_at_end
from ratatoskr.timeline.program import own_frame

PYTHON = """\
Traceback (most recent call last):
  File "/shop/old.py", line 1, in <module>
KeyError: 'logged earlier'
Traceback (most recent call last):
  File "/shop/agent.py", line 12, in <module>
    order = json.loads(reply)
            ^^^^^^^^^^^^^^^^^
  File "/usr/lib/python3.11/json/__init__.py", line 346, in loads
    return _default_decoder.decode(s)
  File "/shop/.venv/lib/python3.11/site-packages/x.py", line 3, in f
json.decoder.JSONDecodeError: Expecting value
"""
GROUP = """\
  + Exception Group Traceback (most recent call last):
  |   File "/shop/agent.py", line 9, in main
  | ExceptionGroup: unhandled errors in a TaskGroup (1 sub-exception)
  +-+---------------- 1 ----------------
    | Traceback (most recent call last):
    |   File "/shop/tools.py", line 4, in stock
    |     raise ValueError("no oak")
    | ValueError: no oak
    +------------------------------------
"""
SYNTAX = "  File \"/shop/agent.py\", line 2\n    if x\n        ^\nSyntaxError: expected ':'\n"
NODE = """\
file:///shop/my%20agent.mjs:7
  return user.cart.items;
                   ^

TypeError: no cart
    at parse (/shop/node_modules/ai/index.js:9:1)
    at async total (file:///shop/my%20agent.mjs:7:20)
    at node:internal/main/run_main_module:28:49 {
  code: 'E'
}

Node.js v20.19.0
"""
JAVA = """\
Exception in thread "main" java.lang.RuntimeException: wrapped
\tat Shop.main(Shop.java:5)
Caused by: java.lang.NumberFormatException: For input string: "oak"
\tat java.base/java.lang.Integer.parseInt(Integer.java:661)
\tat Shop.count(Shop.java:9)
\t... 1 more
"""
DOTNET = "Unhandled exception. System.FormatException: bad\n   at Shop.Main(String[] args) in /shop/Shop.cs:line 8\n"
GO = "panic: no oak\n\ngoroutine 1 [running]:\nmain.count(...)\n\t/shop/main.go:8\nmain.main()\n\t/shop/main.go:4\n"
RUST = "thread 'main' panicked at src/main.rs:4:5:\nno oak\nnote: run with `RUST_BACKTRACE=1` for more\n"
RUBY = "shop.rb:2:in 'Object#count': no oak (ArgumentError)\n\tfrom shop.rb:5:in '<main>'\n"


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        (PYTHON, ("JSONDecodeError", "Expecting value", "agent.py", 12)),
        (GROUP, ("ValueError", "no oak", "tools.py", 4)),
        (SYNTAX, ("SyntaxError", "expected ':'", "agent.py", 2)),
        (NODE, ("TypeError", "no cart", "my agent.mjs", 7)),
        (JAVA, ("NumberFormatException", 'For input string: "oak"', "Shop.java", 9)),
        (DOTNET, ("FormatException", "bad", "Shop.cs", 8)),
        (GO, ("panic", "no oak", "main.go", 8)),
        (RUST, ("panic", "no oak", "src/main.rs", 4)),
        (RUBY, ("ArgumentError", "no oak", "shop.rb", 2)),
        (PYTHON + GO, ("panic", "no oak", "main.go", 8)),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_the_last_exception_leads_to_the_programs_own_line(printed, expected):
    raised = exception_at_end(f"starting\n{printed}", 0, Path("/shop"))
    frame = own_frame(raised.frames)
    assert (raised.type, raised.message, frame.file, frame.line) == expected


@pytest.mark.parametrize("printed", ["", "Error: no such file\n", PYTHON + "carrying on\n" * 50])
def test_other_output_is_no_exception(printed):
    assert exception_at_end(printed, 0, Path("/shop")) is None
