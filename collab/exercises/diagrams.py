"""Before-and-after drawings of the collectives, on four ranks."""

from collections.abc import Iterator

from IPython.display import SVG

# A piece is the ranks that it comes from, and which of their pieces it is, or "" for a whole array.
Piece = tuple[tuple[int, ...], str]
Held = list[list[Piece]]  # by rank

_RANKS = (0, 1, 2, 3)
_LETTERS = "abcd"
_FILLS = ("#9fd0f0", "#f6cd7d", "#8fdcc0", "#eeb9d8")
_BOX, _PITCH, _WIDTH, _HEIGHT = 28, 31, 370, 178

_ONE_EACH: Held = [[((rank,), "")] for rank in _RANKS]
_CUT_UP: Held = [[((rank,), str(piece)) for piece in _RANKS] for rank in _RANKS]
_ALL = [piece for (piece,) in _ONE_EACH]
BEFORE_AND_AFTER: dict[str, tuple[Held, Held]] = {
    "broadcast": ([_ONE_EACH[0], [], [], []], [_ONE_EACH[0]] * 4),
    "scatter": ([_CUT_UP[0], [], [], []], [[piece] for piece in _CUT_UP[0]]),
    "gather": (_ONE_EACH, [_ALL, [], [], []]),
    "reduce": (_ONE_EACH, [[(_RANKS, "")], [], [], []]),
    "allreduce": (_CUT_UP, [[(_RANKS, str(piece)) for piece in _RANKS]] * 4),
    "reduce_scatter": (_CUT_UP, [[(_RANKS, str(rank))] for rank in _RANKS]),
    "allgather": (_ONE_EACH, [_ALL] * 4),
    "alltoall": (_CUT_UP, [list(column) for column in zip(*_CUT_UP, strict=True)]),
}


def diagram(*collectives: str) -> SVG:
    """What each rank holds before and after each of these collectives. A root is rank 0."""
    unknown = [name for name in collectives if name not in list(BEFORE_AND_AFTER)]
    if unknown or not collectives:
        raise ValueError(f"name one or more of {', '.join(BEFORE_AND_AFTER)}, not {unknown}")
    width, height = _WIDTH * min(len(collectives), 2), _HEIGHT * -(-len(collectives) // 2)
    panels = "".join(
        f'<g transform="translate({_WIDTH * (place % 2)} {_HEIGHT * (place // 2)})">'
        f"{''.join(_panel(name))}</g>"
        for place, name in enumerate(collectives)
    )
    return SVG(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" '
        'style="max-width: 100%" font-family="sans-serif" font-size="13" text-anchor="middle" '
        f'fill="#222"><rect width="{width}" height="{height}" fill="white"/>{panels}</svg>'
    )


def _panel(name: str) -> Iterator[str]:
    yield f'<text x="202" y="26" font-size="15" font-weight="bold">{name}</text>'
    yield '<path d="M191 100h22m-7-6l7 6l-7 6" fill="none" stroke="#222" stroke-width="1.5"/>'
    for rank in _RANKS:
        y = 40 + _PITCH * rank
        yield f'<text x="34" y="{y + 19}" fill="#555">rank {rank}</text>'
        for x, held in zip((62, 221), BEFORE_AND_AFTER[name], strict=True):
            size = f'width="{3 * _PITCH + _BOX}" height="{_BOX}"'
            yield f'<rect x="{x}" y="{y}" {size} fill="#f1f1f1"/>'
            for place, piece in enumerate(held[rank]):
                yield from _box(x + _PITCH * place, y, piece)


def _box(x: int, y: int, piece: Piece) -> Iterator[str]:
    """In the colour of the rank that it comes from. A sum has a stripe for each."""
    sources, number = piece
    stripe = _BOX / len(sources)
    for place, source in enumerate(sources):
        size = f'width="{stripe}" height="{_BOX}"'
        yield f'<rect x="{x + place * stripe}" y="{y}" {size} fill="{_FILLS[source]}"/>'
    yield f'<rect x="{x}" y="{y}" width="{_BOX}" height="{_BOX}" fill="none" stroke="#666"/>'
    letter = _LETTERS[sources[0]] if len(sources) == 1 else "Σ"
    yield f'<text x="{x + _BOX / 2}" y="{y + 19}">{letter}{number}</text>'
