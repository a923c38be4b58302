"""Settling which collective a table timed, and on how many ranks, without guessing."""

from collab.costs.bandwidth import bus_factor
from collab.results.logs.text import LogTable, collective_within

# Past this, the printed digits of busbw / algbw could not single out a rank count anyway.
_MOST_RANKS_TO_DEDUCE = 1024


class UnstatedError(ValueError):
    """A log does not say something that the caller must. `names` are `read_log`'s keywords."""

    def __init__(self, message: str, names: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.names = names


def _agrees(table: LogTable, collective: str, world_size: int) -> bool:
    low, high = table.bus_ratio or (0, float("inf"))
    factor = bus_factor(collective, world_size)
    return not (factor < low or factor > high)


def _readings(
    table: LogTable, collective: str | None, world_size: int | None
) -> list[tuple[str, int]]:
    """The collectives and rank counts that the table's layout and its busbw allow."""
    names = [collective] if collective else table.candidates
    counts = [world_size] if world_size else [*range(1, _MOST_RANKS_TO_DEDUCE + 1), 2**30]
    return [(name, n) for name in names for n in counts if _agrees(table, name, n)]


def _options(table: LogTable, world_size: int | None) -> list[str]:
    """What a table could have timed; nothing if there is no telling."""
    if table.collective:
        return [table.collective]
    readings = _readings(table, None, table.world_size or world_size)
    return list(dict.fromkeys(name for name, _ in readings))


def from_file_name(name: str, tables: list[LogTable], world_size: int | None) -> str | None:
    """The collective in a file's name, if some table does not say its own and all could be it."""
    collective = collective_within(name)
    options = [_options(table, world_size) for table in tables]
    needed = any(len(names) != 1 for names in options)
    fits = all(
        collective in names or not (table.collective or table.candidates)
        for table, names in zip(tables, options, strict=True)
    )
    return collective if needed and fits else None


def identify(table: LogTable, collective: str | None, world_size: int | None) -> tuple[str, int]:
    """What the log states, else what the caller gave, else the one reading that its rows allow."""
    collective, world_size = table.collective or collective, table.world_size or world_size
    options: list[str] = []
    if table.bus_ratio and not (collective and world_size):
        readings = _readings(table, collective, world_size)
        options = list(dict.fromkeys(name for name, _ in readings))
        if len(options) == 1:
            collective = options[0]
        if len({n for _, n in readings}) == 1 and readings[0][1] < _MOST_RANKS_TO_DEDUCE:
            world_size = readings[0][1]
    if collective and world_size:
        if not _agrees(table, collective, world_size):
            table.problems.append(
                f"line {table.line}: the log's own busbw does not fit {collective} on "
                f"{world_size} ranks"
            )
        return collective, world_size
    missing = {}
    if not collective:
        missing["collective"] = "which collective it timed" + (
            f" (it could be {' or '.join(options)})" if options else ""
        )
    if not world_size:
        missing["world_size"] = "how many ranks took part"
    raise UnstatedError(
        f"line {table.line}: this {table.tool} table does not say "
        f"{' or '.join(missing.values())}; pass {' and '.join(f'{name}=' for name in missing)}",
        tuple(missing),
    )
