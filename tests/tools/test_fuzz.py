"""The fuzz targets without the fuzzer: their seeds, what fuzzing found, and values of the wrong type."""

import json
import runpy

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import ROOT

TARGETS = runpy.run_path(str(ROOT / "tools" / "fuzz_targets.py"))["TARGETS"]
FOUND = [
    ("body", b'\0\0data: {"choices":[]}\x0b\n\n'),
]
ODD = [None, True, -1, 0, 2**51, 1e308, "", "x", "٣٣٣", "0001-01-01T00:00:00+23:59", [], [[]], [None], {}, {"a": {}}]


def changed(value, data):
    """`value` with one part of it replaced."""
    if not isinstance(value, dict | list) or not value:
        return data.draw(st.sampled_from(ODD))
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = changed(value[key], data) if data.draw(st.integers(0, 4)) else data.draw(st.sampled_from(ODD))
    return copy


@pytest.mark.parametrize("name", TARGETS)
def test_no_seed_breaks_its_target(name):
    target, seeds = TARGETS[name]
    assert len([target(seed) for seed in seeds()]) > 1


@pytest.mark.parametrize(("name", "data"), FOUND)
def test_what_fuzzing_found_raises_nothing(name, data):
    TARGETS[name][0](data)


def documents():
    for seed in TARGETS["importers"][1]():
        if seed.startswith(b'{"log"'):
            yield "importers", json.loads(seed), lambda value: json.dumps(value).encode()
        elif seed.startswith(b"interactions") and b"!!python" not in seed:
            yield "importers", yaml.safe_load(seed), lambda value: yaml.safe_dump(value).encode()
    for seed in TARGETS["table"][1]():
        yield "table", msgspec.msgpack.decode(seed), msgspec.msgpack.encode


@settings(max_examples=100)
@given(st.sampled_from(list(documents())), st.data())
def test_values_of_the_wrong_type_raise_nothing(document, data):
    name, value, encode = document
    TARGETS[name][0](encode(changed(changed(value, data), data)))
