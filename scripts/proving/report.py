"""The report, in Markdown."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from proving.parts import NAMES
from proving.results import NOT_REHEARSED, PASSED, REHEARSED, Result

_MAX_REASONS, _MAX_NAMES, _MAX_CHARACTERS = 10, 3, 300


@dataclass
class Report:
    chosen: Sequence[str]
    is_simulated: bool
    facts: dict[str, str] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    date: str = field(default_factory=lambda: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()))

    @property
    def is_success(self) -> bool:
        verdicts = {result.verdict for result in self.results.values()} - {NOT_REHEARSED}
        return len(self.results) == len(self.chosen) and verdicts in ({PASSED}, {REHEARSED})

    def __str__(self) -> str:
        facts = {"Result": self._summary(), "Date": self.date, **self.facts}
        title = "REHEARSAL: no GPU was used" if self.is_simulated else "inferlane on a GPU"
        sections = [
            [f"# {title}"],
            [f"- {name}: {_line(value)}" for name, value in facts.items()],
            _table(("Part", "Result", "Tests", "Seconds"), map(self._part, NAMES)),
            self._figures(),
            *(_reasons(name, result) for name, result in self.results.items()),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"

    def _summary(self) -> str:
        good = REHEARSED if self.is_simulated else PASSED
        count = sum(result.verdict == good for result in self.results.values())
        text = f"{count} of the {len(NAMES)} parts {good} ({len(self.chosen)} asked for)"
        return text if self.is_success else f"FAILED. {text}"

    def _part(self, name: str) -> tuple[str, ...]:
        if not (result := self.results.get(name)):
            return name, "not finished" if name in self.chosen else "not asked for", "", ""
        counts = ", ".join(f"{count} {outcome}" for outcome, count in result.counts.items())
        return name, result.verdict, counts, f"{result.seconds:.0f}"

    def _figures(self) -> list[str]:
        records = (record for result in self.results.values() for record in result.records)
        if not (figures := [record["figure"] for record in records if "figure" in record]):
            return []
        return _table(list(figures[0]), (figure.values() for figure in figures))


def _reasons(part: str, result: Result) -> list[str]:
    """Tests that ended in the same way for the same reason share a line. Failures come first."""
    groups = defaultdict(list)
    for test in sorted(result.tests, key=lambda test: test["outcome"]):
        if test["outcome"] != "passed" or test["reason"]:
            groups[test["outcome"], _line(test["reason"])].append(test["test"].split("/")[-1])
    lines = []
    for (outcome, reason), names in list(groups.items())[:_MAX_REASONS]:
        more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
        shown = ", ".join(f"`{name}`" for name in names[:_MAX_NAMES])
        lines.append(f"- {part}, {outcome}: {shown}{more}. {reason}".strip())
    if len(groups) > _MAX_REASONS:
        lines.append(f"- {part}: the log has {len(groups) - _MAX_REASONS} more reasons.")
    return lines


def _table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> list[str]:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return [head, "|---" * len(headings) + "|", *body]


def _line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "..."
