"""usage: harness.py TARGET SECONDS FOLDER to fuzz, or harness.py TARGET FILE to replay one input.

A target is a module here with `seeds()`, which gives good inputs, and `check(data)`. Whatever `check` raises, other
than a FeedlineError, is a finding. So is an input that takes too long, or too much memory.
"""

import importlib
import os
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import atheris
from mutations import mutate, mutate_json

SOURCE = Path(__file__).parent.parent / "src"
WATCHED = {  # the packages whose coverage guides each target's search
    "mds": ["formats/mds"],
    "tokens": ["formats/tokens"],
    "arrow": ["formats/arrow"],
    "text": ["formats/text"],
    "tars": ["formats/webdataset"],
    "kernels": ["native"],
    "state": ["loader", "order"],
}
CPU_SECONDS = 5
MEMORY = 2 << 30


class TooSlow(BaseException):
    """No `except Exception` may swallow it."""


def checked(target, data):
    from feedline.errors import FeedlineError

    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        target.check(data)
    except FeedlineError:
        pass
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def keep(error, data, findings):
    """One input for each kind of error and place, so that the search goes on past a finding."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "/feedline/" in frame.filename), frames[-1])
    path = findings / f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.name}"
    if not path.exists():
        path.write_bytes(data)
        print(f"Finding: {path}", *traceback.format_exception(error, limit=-4), sep="\n", file=sys.stderr)


def fuzz(target, seconds, folder):
    corpus, findings = folder / "corpus", folder / "findings"
    corpus.mkdir(parents=True, exist_ok=True)
    findings.mkdir(exist_ok=True)

    def test(data):
        try:
            checked(target, data)
        except (Exception, TooSlow) as error:
            keep(error, data, findings)

    for number, seed in enumerate(target.seeds()):
        target.check(seed)  # a target whose seeds are refused would test nothing
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={findings}/", "-timeout=120", "-verbosity=0"]
    mutator = mutate_json if getattr(target, "HAS_JSON", False) else mutate
    atheris.Setup([sys.argv[0], str(corpus), *options, "-print_final_stats=1"], test, custom_mutator=mutator)
    atheris.Fuzz()


def too_slow(*_):
    raise TooSlow


def main(name, *arguments):
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's overflows
    signal.signal(signal.SIGPROF, too_slow)
    if "ASAN_OPTIONS" not in os.environ:  # the sanitizer reserves terabytes
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    if len(arguments) == 1:
        return checked(importlib.import_module(name), Path(arguments[0]).read_bytes())
    files = (file for package in WATCHED[name] for file in (SOURCE / "feedline" / package).rglob("*.py"))
    with atheris.instrument_imports(include=[".".join(f.relative_to(SOURCE).with_suffix("").parts) for f in files]):
        target = importlib.import_module(name)
        return fuzz(target, int(arguments[0]), Path(arguments[1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
