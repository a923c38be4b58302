"""Which ranks a call was made with."""

import re
from typing import Any

from collab.results.logs.profiler.recording import Group, Recording


def _parsed(ranks: Any) -> tuple[int, ...]:
    """torch cuts a long list to its start and its last entry: "[0, 8, 16, ..., 504]"."""
    if not isinstance(ranks, str):
        return tuple(map(int, ranks or ()))
    is_cut, ranks = "..." in ranks, tuple(map(int, re.findall(r"\d+", ranks)))
    if not is_cut:
        return ranks
    whole = tuple(range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]))
    return whole if whole[: len(ranks) - 1] == ranks[:-1] and whole[-1] == ranks[-1] else ()


class Groups:
    """The process groups of one rank."""

    def __init__(self, recording: Recording, world_size: int) -> None:
        self._problems, self._world = recording.problems, tuple(range(world_size))
        self._configs = {str(c["pg_name"]): c for c in recording.job.get("pg_config") or ()}
        self._known: dict[str, Group] = {}

    def of(self, args: dict[str, Any], backend: str) -> Group:
        """The group that an event's `args` name, or else the backend's largest."""
        if "Process Group Name" in args:
            id_ = str(args["Process Group Name"])
            if id_ not in self._known:
                about = self._configs.get(id_, {})
                members = _parsed(about.get("ranks") or args.get("Process Group Ranks"))
                name = about.get("pg_desc") or args.get("Process Group Description")
                if members or args.get("Group size") == len(self._world):
                    self._known[id_] = self._group(id_, name, members)
            if id_ in self._known:
                return self._known[id_]
        if backend not in self._known:
            self._known[backend] = self._largest(backend)
        return self._known[backend]

    def _largest(self, backend: str) -> Group:
        configs = [c for c in self._configs.values() if backend in c.get("backend_config", backend)]
        choices = {_parsed(config.get("ranks")) or self._world for config in configs}
        if len(choices) > 1:
            self._problems.append(
                f"The job has subgroups, and the trace does not say on which a {backend} call was "
                "made: the largest is assumed, so partners and bytes sent may be wrong"
            )
        return self._group(backend, None, max(sorted(choices), key=len, default=()))

    def _group(self, id_: str, name: str | None, members: tuple[int, ...]) -> Group:
        members = members or self._world
        if name in (None, "", "undefined", "default_pg"):
            name = "world" if members == self._world else str(list(members))
        return Group(id_, str(name), members)
