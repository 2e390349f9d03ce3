"""Draws throughput ratios as an SVG bar chart that reads on a light or a dark page."""

from collections.abc import Mapping
from html import escape

from benchmarks.measure import Ratio

_WIDTH, _LEFT, _TOP, _ROW = 720, 210, 36, 24


def draw(ratios: Mapping[str, Ratio], peer: str) -> str:
    scale = (_WIDTH - _LEFT - 50) / max(1, *(ratio.high for ratio in ratios.values()))
    bottom = _TOP + _ROW * len(ratios)
    parts = [f'<text x="{_LEFT}" y="18">Requests a second, as a multiple of {peer}\'s</text>']
    for row, (name, ratio) in enumerate(ratios.items()):
        y = _TOP + _ROW * row + _ROW // 2
        low, high = (round(_LEFT + value * scale) for value in (ratio.low, ratio.high))
        colour = "#2f81f7" if ratio.median >= 1 else "#d29922"
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LEFT}" y="{y - 8}" width="{ratio.median * scale:.0f}" height="16" '
            f'fill="{colour}"/>',
            f'<path d="M{low} {y}H{high}" stroke="#768390" stroke-width="2"/>',
            f'<text x="{high + 6}" y="{y + 4}">{ratio.median:.2f}</text>',
        ]
    even = round(_LEFT + scale)
    parts += [
        f'<path d="M{even} {_TOP}V{bottom}" stroke="#768390" stroke-dasharray="3"/>',
        f'<text x="{even}" y="{bottom + 16}" text-anchor="middle">{peer}</text>',
    ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 24}" '
        'font-family="sans-serif" font-size="13" fill="#768390">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
