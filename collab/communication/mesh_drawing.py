"""A mesh as SVG, written by hand since the ranks never load matplotlib."""

import math
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

MOST_RANKS = 256
_ACROSS, _DOWN, _OTHER = "#0072b2", "#d55e00", "#555555"
_NODE_FILLS = ("#fdf0c2", "#d5efe3", "#e6dff3", "#e4e4e4")
_BOX, _PITCH, _LEFT, _TOP, _LINE, _PAGE = 48, 68, 64, 46, 20, 760


def svg(shape: dict[str, int], nodes: Sequence[int] | None = None) -> str:
    """The last axis runs across, the one before it down, and the others from panel to panel."""
    if (n := math.prod(shape.values())) > MOST_RANKS:
        raise ValueError(f"a mesh is drawn for up to {MOST_RANKS} ranks, and this one has {n:,}")
    axes, ranks = list(shape), np.arange(n).reshape(tuple(shape.values()))
    grids = np.atleast_2d(ranks)
    *outer, rows, columns = grids.shape
    wide, high = _LEFT + columns * _PITCH, _TOP + rows * _PITCH
    in_a_row = min(math.prod(outer), max(_PAGE // wide, 1))
    parts = []
    for number, place in enumerate(np.ndindex(*outer)):
        x, y = number % in_a_row * wide, number // in_a_row * high
        heading = ", ".join(f"{axis} {at}" for axis, at in zip(axes, place, strict=False))
        panel = "".join(_panel(grids[place], axes, heading, nodes))
        parts.append(f'<g transform="translate({x} {y})">{panel}</g>')

    below = -(-len(parts) // in_a_row) * high
    keys = [f"{axis}: {_groups(ranks, at)}" for at, axis in enumerate(axes)]
    for line, key in enumerate(keys):
        colour = {1: _ACROSS, 2: _DOWN}.get(len(keys) - line, _OTHER)
        parts.append(_text(10, below + _LINE * (line + 0.5), key, colour, 'text-anchor="start"'))
    width, height = max(in_a_row * wide, 20 + 7 * max(map(len, keys))), below + _LINE * len(keys)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" '
        'role="img" style="max-width: 100%" font-family="sans-serif" font-size="13" '
        f'text-anchor="middle"><desc>A mesh of {n} ranks. {escape(". ".join(keys))}.</desc>'
        f'<rect width="{width}" height="{height}" fill="white"/>{"".join(parts)}</svg>'
    )


def _groups(ranks: np.ndarray, axis: int) -> str:
    """Which ranks talk to each other along an axis."""
    groups = np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis]).tolist()
    if ranks.size > 16:
        groups = [str(groups[0] if len(groups[0]) <= 8 else f"{len(groups[0])} ranks"), "…"]
    return " ".join(map(str, groups))


def _panel(
    grid: np.ndarray, axes: list[str], heading: str, nodes: Sequence[int] | None
) -> Iterator[str]:
    xs = [_LEFT + _PITCH * column + _BOX // 2 for column in range(grid.shape[1])]
    ys = [_TOP + _PITCH * row + _BOX // 2 for row in range(grid.shape[0])]
    band = 'stroke-width="8" fill="none"'
    yield _text((xs[0] + xs[-1]) / 2, 17, heading, _OTHER, 'font-weight="bold"')
    for column, x in enumerate(xs):
        yield _text(x, _TOP - 8, f"{axes[-1]} {column}", _ACROSS)
        yield f'<path d="M{x} {ys[0]}V{ys[-1]}" stroke="{_DOWN}" {band}/>'
    for row, y in enumerate(ys):
        if len(axes) > 1:
            yield _text(_LEFT - 8, y + 5, f"{axes[-2]} {row}", _DOWN, 'text-anchor="end"')
        yield f'<path d="M{xs[0]} {y}H{xs[-1]}" stroke="{_ACROSS}" {band}/>'
        for x, rank in zip(xs, grid[row].tolist(), strict=True):
            fill = _NODE_FILLS[nodes[rank] % len(_NODE_FILLS)] if nodes else "#f6f6f6"
            corner = f'x="{x - _BOX // 2}" y="{y - _BOX // 2}"'
            yield f'<rect {corner} width="{_BOX}" height="{_BOX}" fill="{fill}" stroke="#666"/>'
            yield _text(x, y + (0 if nodes else 6), str(rank), "#222", 'font-size="17"')
            if nodes:
                yield _text(x, y + 16, f"node {nodes[rank]}", _OTHER, 'font-size="10"')


def _text(x: float, y: float, words: str, colour: str, more: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" {more}>{escape(words)}</text>'
