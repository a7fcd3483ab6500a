"""Throughput ratios and peak memory as SVG. Drawn by hand: it must work offline, and repeat."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

from trainmend.proof.recorded import Recorded
from trainmend.proof.results import BenchmarkRow
from trainmend.reporting import summary

_WIDTH, _TOP, _ROW = 1100, 64, 30
_RATIOS, _MEMORY = (400, 730), (870, 1040)
_INK, _GREY, _BLUE = "#1f2328", "#a8b1ba", "#0b62c4"
_TICKS = (0.1, 0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 10, 20, 50, 100, 200, 500, 1000)


def draw(found: Sequence[Recorded]) -> str:
    lines = list(_lines(found))
    rows = [row for _, row in lines if row]
    bottom = _TOP + _ROW * len(lines)
    place = _log_scale(rows)
    most = max((size for row in rows for size in row.peak_bytes.values()), default=0)
    parts = [
        f'<rect width="{_WIDTH}" height="{bottom + 30}" fill="white"/>',
        _text(_RATIOS[0], 22, "Speed with the cure, against the original", 'font-weight="bold"'),
        _text(_RATIOS[0], 42, "● mean and 95% bounds  ◇ goal  (log scale)"),
        _text(_MEMORY[0], 22, "torch's peak GPU memory, GiB", 'font-weight="bold"'),
        _text(_MEMORY[0], 42, "■ original", 'fill="#78828c"'),
        _text(_MEMORY[0] + 80, 42, "■ patched", f'fill="{_BLUE}"'),
    ]
    for tick in _TICKS:
        if _RATIOS[0] <= (x := place(tick)) <= _RATIOS[1]:
            colour = _GREY if tick == 1 else "#e6e9ec"
            parts.append(f'<path d="M{x:.1f} {_TOP - 8}V{bottom}" stroke="{colour}"/>')
            parts.append(_text(x, bottom + 16, f"{tick:g}×", 'text-anchor="middle"'))
    for index, (title, row) in enumerate(lines):
        y = _TOP + _ROW * index + _ROW // 2
        weight = "" if row else ' font-weight="bold"'
        parts.append(_text(_RATIOS[0] - 14, y + 4, title, f'text-anchor="end"{weight}'))
        if row:
            parts += [*_ratio(row, y, place), *_memory(row, y, most)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 30}" role="img" '
        f'font-family="sans-serif" font-size="13" fill="{_INK}">\n'
        "<title>Speed and peak GPU memory</title>\n" + "\n".join(parts) + "\n</svg>\n"
    )


def _lines(found: Sequence[Recorded]) -> Iterator[tuple[str, BenchmarkRow | None]]:
    """The benchmarks of each GPU model, under a line that names it."""
    by_place: dict[str, list[tuple[str, BenchmarkRow]]] = {}
    for each in found:
        for row in each.result.benchmarks:
            if row.ratio:
                title = f"{each.result.case}, {row.title}{' (stale)' * bool(each.stale)}"
                by_place.setdefault(summary.place(row, each.result), []).append((title, row))
    for name in sorted(by_place, key=lambda name: (name == "CPU", name)):
        yield name, None
        yield from by_place[name]


def _log_scale(rows: Sequence[BenchmarkRow]) -> Callable[[float], float]:
    ends = [v for row in rows if row.ratio for v in (row.ratio.lower, row.ratio.upper, row.target)]
    low, high = math.log(0.9 * min([1, *ends])), math.log(1.1 * max([1, *ends]))
    left, right = _RATIOS
    return lambda value: left + (right - left) * (math.log(value) - low) / (high - low)


def _ratio(row: BenchmarkRow, y: int, place: Callable[[float], float]) -> Iterator[str]:
    if not row.ratio:
        return
    lower, mean, upper = map(place, (row.ratio.lower, row.ratio.mean, row.ratio.upper))
    target = place(row.target)
    yield f'<path d="M{target:.1f} {y - 7}l5 7l-5 7l-5 -7z" fill="none" stroke="{_INK}"/>'
    bounds = f"M{lower:.1f} {y - 5}v10m0 -5H{upper:.1f}m0 -5v10"
    yield f'<path d="{bounds}" fill="none" stroke="{_BLUE}"/>'
    yield f'<circle cx="{mean:.1f}" cy="{y}" r="3.5" fill="{_BLUE}"/>'
    yield _text(max(upper, target) + 10, y + 4, summary.headline(row))


def _memory(row: BenchmarkRow, y: int, most: int) -> Iterator[str]:
    left, right = _MEMORY
    for arm, top, colour in (("original", y - 11, _GREY), ("patched", y + 1, _BLUE)):
        if size := row.peak_bytes.get(arm):
            width = (right - left) * size / most
            yield f'<rect x="{left}" y="{top}" width="{width:.1f}" height="10" fill="{colour}"/>'
            yield _text(left + width + 5, top + 9, f"{size / 2**30:.1f}", 'font-size="11"')


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
