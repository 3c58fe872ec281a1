"""Time this package beside the fastest peers, on this machine. It needs no network and no Jupyter.

The exit status is 1 if a case failed, or disagreed with its peer.
"""

import argparse
import inspect
import json
import sys
import typing
from collections.abc import Callable

from forge_lab.benchmarks import studies, suite
from forge_lab.errors import ForgeError
from forge_lab.settings import BenchmarkSettings, NotebookSettings

COMMAND = "python -m forge_lab.benchmarks"
STUDIES: dict[str, Callable[..., None]] = {name: getattr(studies, name) for name in studies.__all__}


def main(words: list[str]) -> int:
    """Run the study that the first word names, or else the suite. Return the exit status."""
    if words and words[0] in STUDIES:
        _run_study(STUDIES[words[0]], words[1:])
        return 0
    epilog = (
        f"These measure results and not speed. Each runs alone, and has its own --help: {' '.join(STUDIES)}"
    )
    parser = argparse.ArgumentParser(COMMAND, description=__doc__, epilog=epilog)
    names = f"by default: {' '.join(suite.USUAL)}. Also: {' '.join((*suite.ON_REQUEST, *suite.GROUPS))}"
    parser.add_argument("cases", nargs="*", metavar="NAME", help=names)
    for name in ("preset", "work_dir", "seed", "device"):
        field = NotebookSettings.model_fields[name]
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=field.description)
    parser.add_argument(
        "--quick", action="store_true", help=BenchmarkSettings.model_fields["quick"].description
    )
    parser.add_argument("--json", action="store_true", help="print JSON; the text then goes to stderr")
    given = vars(parser.parse_intermixed_args(words))
    settings, as_json = (
        BenchmarkSettings(cases=given.pop("cases"), quick=given.pop("quick")),
        given.pop("json"),
    )
    stream = sys.stderr if as_json else sys.stdout
    stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a terminal may know ASCII only
    report = suite.run_benchmarks(
        NotebookSettings(**given),
        settings,
        lambda case: print(f"{suite.case_text(case)}\n", file=stream, flush=True),
    )
    print(suite.closing_text(report), file=stream)
    if as_json:
        print(json.dumps(report, indent=2))
    return int(any(case["failed"] for case in report["cases"]))


def _run_study(study: Callable[..., None], words: list[str]) -> None:
    """Call a function whose signature is its command line: keyword-only parameters are flags."""
    parser = argparse.ArgumentParser(
        f"{COMMAND} {study.__name__}",
        description=inspect.getdoc(study),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    for name, parameter in inspect.signature(study).parameters.items():
        kind = parameter.annotation
        if parameter.default is None:
            kind = typing.get_args(kind)[0]  # of `kind | None`
        origin, inner = typing.get_origin(kind), typing.get_args(kind)
        options: dict[str, typing.Any] = (
            {"choices": inner} if origin is typing.Literal else {"type": (*inner, kind)[0]}
        )
        if parameter.kind is parameter.KEYWORD_ONLY:
            parser.add_argument(
                f"--{name}", default=parameter.default, help="default: %(default)s", **options
            )
        else:
            parser.add_argument(name, nargs="+" if origin is list else None, **options)
    study(**vars(parser.parse_args(words)))


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (ForgeError, OSError) as error:
        sys.exit(f"benchmarks: {error}")
    except KeyboardInterrupt:
        sys.exit("benchmarks: interrupted. The finished cases are saved under work_dir, in benchmarks.")
