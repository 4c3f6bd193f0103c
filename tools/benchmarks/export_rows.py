"""`export` of an agent that resends 2 MB in each turn."""

import data
from cost import command_cost

FORMATS = {
    "har": ["--format", "har"],
    "vcr": ["--format", "vcr"],
    "markdown": ["--format", "markdown"],
    "html": ["--format", "html"],
    "curl": ["--format", "curl"],
    "otlp": ["--format", "otlp", "--content"],
}


def _costs(folder, turns):
    path, result = data.resent(folder, turns), {}
    for name, flags in FORMATS.items():
        result |= command_cost(name, "export", path, *flags)
    result |= command_cost("one_turn", "export", path, "--turn", 1, "--force", "-o", folder / "one-turn.sse.zst")
    return result | {"vcr_to_har": result["vcr_cpu_s"] / result["har_cpu_s"]}


def exporting(folder):
    return _costs(folder, 300)


def exporting_10x(folder):
    return _costs(folder, 3000)
