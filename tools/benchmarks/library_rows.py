"""`find` and `ls` over 1,000 recordings, beside `show` on a small file."""

import os
import random
import subprocess
import time
from statistics import median

import data
from terminal import RATATOSKR


def finding(folder):
    (library := folder / "library").mkdir(exist_ok=True)
    rng = random.Random(3)
    for number in range(1000):
        asked = ([{"role": "user", "content": f"Question {number}.{turn}"}] for turn in range(5))
        data.write(library / f"{number}.sse.zst", ((each, map(data.delta, data.prose(200, rng))) for each in asked))
    (index := library / "index-2.sqlite").unlink(missing_ok=True)

    def once(*arguments):
        start, environment = time.perf_counter(), os.environ | {"RATATOSKR_DIR": str(library)}
        subprocess.run([*RATATOSKR, *arguments], check=True, capture_output=True, env=environment)
        return (time.perf_counter() - start) * 1e3

    cold = once("find", "question 7.1")
    commands = {
        "show": ["show", data.chat(folder, 1, 100)],
        "rare": ["find", "question 7.1"],
        "common": ["find", "question", "--json"],
        "short": ["find", "zz"],
        "ls": ["ls"],
    }
    times = zip(*[[once(*command) for command in commands.values()] for _ in range(11)], strict=True)
    warm = {f"{name}_ms": median(each) for name, each in zip(commands, times, strict=True)}
    return {"cold_s": cold / 1e3, **warm, "index_mb": index.stat().st_size / 1e6}
