"""Fuzz one of our own parsers with atheris, which is not among the project's dependencies.

    python tools/fuzz.py TARGET [SECONDS] [CORPUS_FOLDER]
    python tools/fuzz.py TARGET --replay FILE

An input that breaks a target is saved in the current folder as crash-*, timeout-* or oom-*.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ratatoskr"]):
    from fuzz_targets import TARGETS, WORDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("seconds", nargs="?", type=int, default=120)
    parser.add_argument("corpus", nargs="?", type=Path, help="more inputs to start from; new ones are added to it")
    parser.add_argument("--replay", type=Path, help="run the target once, on this input")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    target, seeds = TARGETS[options.target]
    if options.replay:
        target(options.replay.read_bytes())
        return
    # libFuzzer leaves by _exit, so nothing could remove a folder of our own.
    corpus = options.corpus or Path(tempfile.gettempdir(), f"ratatoskr-fuzz-{options.target}")
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    words = corpus / "words.dict"
    words.write_text("".join('"{}"\n'.format("".join(f"\\x{byte:02x}" for byte in word)) for word in WORDS))
    limits = [f"-max_total_time={options.seconds}", "-timeout=10", "-rss_limit_mb=1024", "-max_len=8192"]
    atheris.Setup([sys.argv[0], str(corpus), f"-dict={words}", f"-seed={options.seed}", *limits], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
