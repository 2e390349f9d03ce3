"""Prints Markdown tables."""


def head(*headings: str) -> None:
    print()
    row(*headings)
    print("|---" * len(headings) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
