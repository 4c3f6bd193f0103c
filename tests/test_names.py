import re
from collections import Counter

from tests.support import ROOT


def test_one_name_is_one_class():
    sources = (path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"(?m)^class (\w+)", source))
    assert (len(names) > 100, [name for name, count in names.items() if count > 1]) == (True, [])
