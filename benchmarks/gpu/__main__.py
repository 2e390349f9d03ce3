"""Measures the GPU path against its targets, and checks every answer.

The two sides take turns. A ratio is the median over the rounds, with the lowest and the highest.
The exit status is 1 if a case fails or misses its target.
"""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import tables
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.sides import measure
from benchmarks.measure import Schedule


def run(name: str, schedule: Schedule, is_rehearsal: bool) -> Iterator[dict[str, Any]]:
    try:
        with Bench(is_rehearsal) as bench:
            for index, comparison in enumerate(CASES[name](bench)):
                record = measure(comparison, schedule).judged(is_rehearsal)
                reason = " ".join(f"The server said: {text}" for text in bench.warnings())
                yield {"test": f"{name} {index + 1}" if index else name, "reason": reason, **record}
    except (Exception, SystemExit) as error:  # a server that does not start raises the latter
        traceback.print_exc()
        yield {"test": name, "outcome": "failed", "reason": str(error)[-290:] or repr(error)}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench-gpu", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    add("--rounds", type=int, help="5 by default")
    add("--seconds", type=float, help="of one side's turn; 2 by default")
    add("--simulated", action="store_true", help="rehearse at tiny sizes, without a GPU")
    add("--records", type=Path, default=os.devnull, help="a file for the results, as JSON lines")
    options = parser.parse_intermixed_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is named {min(unknown)}")
    if any(value is not None and not value > 0 for value in (options.rounds, options.seconds)):
        parser.error("--rounds and --seconds must be above 0")
    if not (options.simulated or torch.cuda.is_available()):
        reason = "torch finds no CUDA device. --simulated rehearses without one"
        record = {"test": "benchmark", "outcome": "failed", "reason": reason}
        options.records.write_text(json.dumps(record) + "\n")
        sys.exit(f"error: {reason}")
    rounds, seconds = (2, 0.1) if options.simulated else (5, 2)
    schedule = Schedule(options.rounds or rounds, options.seconds or seconds)
    where = "REHEARSAL: no GPU" if options.simulated else torch.cuda.get_device_name(0)
    print(f"{where}, torch {torch.__version__}")

    records = []
    with options.records.open("w", buffering=1) as file:
        for name in options.cases or CASES:
            print(json.dumps({"test": name, "outcome": "not finished", "reason": ""}), file=file)
            for record in run(name, schedule, options.simulated):
                print(json.dumps(record), file=file)
                records.append(record)
    for index, cells in enumerate(each["figure"] for each in records if "figure" in each):
        if not index:
            tables.head(*cells)
        tables.row(*cells.values())
    for record in filter(lambda each: each["reason"], records):
        print(f"\n{record['test']}, {record['outcome']}: {record['reason']}")
    sys.exit(any(record["outcome"] != "passed" for record in records))


if __name__ == "__main__":
    main()
