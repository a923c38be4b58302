"""What the ranks check together before a sweep starts: its methods, transports and memory."""

from typing import Any

from collab.algorithms.counting import own_log
from collab.communication import Communicator
from collab.costs import Link, format_bytes
from collab.experiments import room
from collab.experiments.bandwidth_sweep import methods
from collab.experiments.bandwidth_sweep.timing import TRANSPORTS, communicator_for

# Arrays of the message's size that a rank holds: input, result and scratch, and for a compressor
# its errors and intermediate values too.
_COPIES, _COPIES_COMPRESSED = 4, 10


def refusal(
    world: Communicator,
    collective: str,
    specs: dict[str, Any],
    transports: list[str],
    largest: int,
    link: Link | None,
) -> Exception | None:
    """The reason why the sweep cannot run, returned so that the notebook can raise it plainly."""
    try:
        for label, spec in specs.items():
            methods.validate(label, spec, collective)
        for transport in transports:
            communicator_for(world, transport).using(**TRANSPORTS[transport])
        _require_memory(world, collective, specs, transports, largest)
        if any(map(methods.is_one_shot, specs.values())):
            _try_symmetric_memory(world, largest, link)
    except (TypeError, ValueError) as error:
        return error
    return None


def _require_memory(
    world: Communicator, collective: str, specs: dict[str, Any], transports: list[str], largest: int
) -> None:
    copies = _COPIES_COMPRESSED if any(map(methods.is_reducer, specs.values())) else _COPIES
    algorithms = [methods.name_of_algorithm(spec, collective) for spec in specs.values()]
    if world.rank == 0 and "parameter-server" in algorithms:
        copies = max(copies, world.size + 1)
    staged = 0 if world.device == "cpu" else 2 if {"mpi", "torch"} & set(transports) else 1
    if short := room.shortage(world, copies * largest, staged * largest):
        raise room.NoRoom(
            f"messages of {format_bytes(largest)} would need {short}: keep the sizes under "
            f"{format_bytes(largest * short.free // short.needed)}"
        )


def _try_symmetric_memory(world: Communicator, largest: int, link: Link | None) -> None:
    with (
        own_log(world),
        world.using("auto"),
        world.link(link, warn=False),
        methods.workspace_for(world, largest) as workspace,
    ):
        workspace.allreduce(world.xp.zeros(0))
