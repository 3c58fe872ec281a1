"""Our speed beside that of the fastest peers, on this machine. It needs no network and no Jupyter.

    python benchmarks/speed.py [NAME...] [--preset gpu|cpu|smoke] [--quick] [--json]

The exit status is 1 if a case failed or disagreed with its peer. A missed target is not a failure.
"""

import argparse
import json
import sys

from forge_lab.benchmarks import run_benchmarks
from forge_lab.benchmarks.cases import CASES
from forge_lab.benchmarks.text import case_text, closing_text
from forge_lab.errors import ForgeError
from forge_lab.settings import BenchmarkSettings, NotebookSettings


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cases", nargs="*", metavar="NAME", help=f"kernels for all of those, or: {' '.join(CASES)}"
    )
    for name in ("preset", "work_dir", "seed", "device"):
        field = NotebookSettings.model_fields[name]
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=field.description)
    parser.add_argument(
        "--quick", action="store_true", help=BenchmarkSettings.model_fields["quick"].description
    )
    parser.add_argument("--json", action="store_true", help="print JSON; the text then goes to stderr")
    given = vars(parser.parse_args())
    as_json = given.pop("json")
    stream = sys.stderr if as_json else sys.stdout
    stream.reconfigure(errors="backslashreplace")  # a terminal may know ASCII only
    settings = BenchmarkSettings(cases=given.pop("cases"), quick=given.pop("quick"))
    report = run_benchmarks(
        NotebookSettings(**given),
        settings,
        lambda case: print(case_text(case), end="\n\n", file=stream, flush=True),
    )
    print(closing_text(report), file=stream)
    if as_json:
        print(json.dumps(report, indent=2))
    return int(any(case["failed"] for case in report["cases"]))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ForgeError, OSError) as error:
        sys.exit(f"speed.py: {error}")
    except KeyboardInterrupt:
        sys.exit("speed.py: interrupted. The finished cases are saved under work_dir, in benchmarks.")
