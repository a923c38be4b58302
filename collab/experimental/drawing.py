"""Graphs side by side as SVG, written by hand so that a rank needs no Graphviz or matplotlib.

Time runs downwards, computation on the left and communication on the right. Beside them, a bar
shows each parameter for as long as it takes up memory: pale while it is still on its way.
"""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from html import escape
from itertools import accumulate

from collab.costs.units import format_bytes
from collab.experimental.outline import COLLECTIVE, COMPUTE, INPUT, OUTPUT, VIEW, Outline, Row

_ROW, _BOX, _TOP, _ARCS, _GAP, _BAR, _CHARACTER = 23, 18, 56, 44, 24, 9, 6.7
_LONGEST_LABEL = 36
_INK, _LINE, _BLUE, _CHANGED = "#222222", "#888888", "#0072b2", "#fff1b8"
_FILLS = {
    INPUT: "#ffffff",
    COMPUTE: "#e6e6e6",
    VIEW: "#f6f6f6",
    OUTPUT: "#ffffff",
    COLLECTIVE: "#e9bcd5",
    "gather": "#bfe1f6",
    "wait": "#7cc0ea",
    "release": "#ffffff",
    "reduce_grad": "#f5c871",
    "end_backward": "#f5c871",
    "free": "#a8dfcb",
}
_ON_THE_LEFT = (INPUT, COMPUTE, VIEW, OUTPUT)


class Drawing:
    """Outlines by their titles. With `compare`, the rows that differ between two are marked."""

    def __init__(self, panels: Mapping[str, Outline], compare: bool = False) -> None:
        self._panels, self._compare = dict(panels), compare

    def _repr_svg_(self) -> str:
        outlines = list(self._panels.values())
        if self._compare:
            places, changed = _aligned(*outlines)
        else:
            places = [{row.name: i for i, row in enumerate(rows)} for rows in outlines]
            changed = set()
        lines = 1 + max(max(place.values()) for place in places)
        parts, x = [], 0.0
        for (title, rows), place in zip(self._panels.items(), places, strict=True):
            panel = _Panel(title, rows, place, lines)
            parts.append(f'<g transform="translate({x:g})">{"".join(panel.draw(changed))}</g>')
            x += panel.width
        height = _TOP + lines * _ROW + 6
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{x:g}" height="{height}" role="img" '
            f'viewBox="0 0 {x:g} {height}" font-family="DejaVu Sans Mono, Menlo, monospace" '
            f'font-size="11" fill="{_INK}"><title>{escape(" and ".join(self._panels))}</title>'
            '<marker id="collab-tip" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="6" '
            f'markerHeight="6" orient="auto"><path d="M0 0L6 3L0 6z" fill="{_LINE}"/></marker>'
            f'<rect width="100%" height="100%" fill="#ffffff"/>{"".join(parts)}</svg>'
        )

    def __repr__(self) -> str:
        return "\n".join(
            f"{title}: {', '.join(row.label for row in rows if row.kind != INPUT)}"
            for title, rows in self._panels.items()
        )


def _aligned(before: Outline, after: Outline) -> tuple[list[dict[str, int]], set[str]]:
    """A line for each row, the same on both sides where it is unchanged; and the changed ones."""
    left, right = ([row.name for row in rows] for rows in (before, after))
    places: list[dict[str, int]] = [{}, {}]
    changed: set[str] = set()
    line = 0
    for tag, a, b, c, d in SequenceMatcher(None, left, right, autojunk=False).get_opcodes():
        for place, names in zip(places, (left[a:b], right[c:d]), strict=True):
            place.update({name: line + i for i, name in enumerate(names)})
            changed.update(names if tag != "equal" else ())
        line += max(b - a, d - c)
    # When a gather moves past a node, the comparison may as well blame that node.
    stayed = {row.name for row in before if row.kind != "gather"} & set(right)
    return places, changed - stayed


class _Panel:
    def __init__(self, title: str, rows: Outline, place: dict[str, int], lines: int) -> None:
        self._title, self._rows, self._place = title, {row.name: row for row in rows}, place
        left = _width([row for row in rows if row.kind in _ON_THE_LEFT])
        right = _width([row for row in rows if row.kind not in _ON_THE_LEFT])
        self._columns = (_ARCS, left), (_ARCS + left + _GAP, right)
        self._stays = _stays(rows, place, lines)
        self._lanes = _lanes([(first, last) for _, first, _, last in self._stays])
        self._bars_from = _ARCS + left + (_GAP + right if right else 0) + 8
        bars = _BAR * (1 + max(self._lanes, default=-1))
        self.width = round(max(self._bars_from + bars, _ARCS + 8 * len(title), 230) + 16)

    def draw(self, changed: set[str]) -> Iterator[str]:
        yield _text(_ARCS, 22, self._title, 'font-size="13" font-weight="bold"')
        if self._stays:
            note = f"at most {format_bytes(self._peak())} gathered"
            yield _text(_ARCS, 40, note, f'fill="{_BLUE}"')
        for name in [name for name in self._rows if name in changed]:
            top = _middle(self._place[name]) - _ROW / 2
            yield _rectangle(6, top, self.width - 12, _ROW, f'fill="{_CHANGED}"')
        for row in self._rows.values():
            yield from (self._arrow(self._rows[name], row) for name in row.inputs)
        for row in self._rows.values():
            x, width, y = self._box(row)
            edge = _BLUE if row.parameter and row.kind in (INPUT, "release") else _LINE
            corner = 9 if row.kind in (INPUT, OUTPUT) else 2
            style = f'rx="{corner}" fill="{_FILLS[row.kind]}" stroke="{edge}" stroke-width="0.8"'
            yield _rectangle(x, y - _BOX / 2, width, _BOX, style)
            yield _text(x + width / 2, y + 4, _short(row.label), 'text-anchor="middle"')
        for (_, first, arrived, last), lane in zip(self._stays, self._lanes, strict=True):
            for begin, end, fill in ((first, arrived, _FILLS["gather"]), (arrived, last, _BLUE)):
                x, height = self._bars_from + lane * _BAR, (end - begin) * _ROW
                yield _rectangle(x, _middle(begin), _BAR - 3, height, f'fill="{fill}"')

    def _peak(self) -> int:
        changes = [(first, size) for size, first, _, _ in self._stays]
        changes += [(last, -size) for size, _, _, last in self._stays]
        return max(accumulate(change for _, change in sorted(changes)))

    def _box(self, row: Row) -> tuple[float, float, float]:
        return *self._columns[row.kind not in _ON_THE_LEFT], _middle(self._place[row.name])

    def _arrow(self, source: Row, target: Row) -> str:
        (x1, w1, y1), (x2, w2, y2) = self._box(source), self._box(target)
        if x1 != x2:
            x1, x2 = (x1 + w1, x2) if x1 < x2 else (x1, x2 + w2)
            middle = (x1 + x2) / 2
            path = f"M{x1:g} {y1:g}C{middle:g} {y1:g} {middle:g} {y2:g} {x2:g} {y2:g}"
        else:
            bow = x1 - min(14 + 4 * (y2 - y1) / _ROW, _ARCS + 6 if x1 == _ARCS else _GAP)
            path = f"M{x1:g} {y1 + 3:g}C{bow:g} {y1 + 3:g} {bow:g} {y2 - 3:g} {x2:g} {y2 - 3:g}"
        return f'<path d="{path}" fill="none" stroke="{_LINE}" marker-end="url(#collab-tip)"/>'


def _stays(
    rows: Outline, place: dict[str, int], lines: int
) -> list[tuple[int, float, float, float]]:
    """Each gathered parameter's bytes, and the lines on which it starts, arrives and leaves."""
    at = {(row.kind, row.parameter): place[row.name] for row in rows}
    stays = []
    for row in rows:
        if row.kind == "wait" and row.parameter:
            first = at.get(("gather", row.parameter), -0.5)
            arrived = place[row.name] if first >= 0 else first
            last = at.get(("release", row.parameter), lines - 0.5)
            stays.append((row.parameter.bytes, first, arrived, last))
    return sorted(stays, key=lambda stay: stay[1])


def _lanes(spans: list[tuple[float, float]]) -> list[int]:
    """The first free lane for each of the spans, which are in order of their starts."""
    busy_until: dict[int, float] = {}
    lanes = []
    for first, last in spans:
        lanes.append(next((i for i, end in busy_until.items() if end < first), len(busy_until)))
        busy_until[lanes[-1]] = last
    return lanes


def _middle(line: float) -> float:
    return _TOP + (line + 0.5) * _ROW


def _short(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"


def _width(rows: list[Row]) -> int:
    return max((round(len(_short(row.label)) * _CHARACTER) + 16 for row in rows), default=0)


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(text)}</text>'


def _rectangle(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" {style}/>'
