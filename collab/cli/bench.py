"""`collab bench`: a size sweep from the shell, in the manner of nccl-tests."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

import collab
from collab.arguments import require_name
from collab.cli.common import INTERRUPTED, plain_warnings, require_writable, split_commas
from collab.cluster.processes import RANK_AND_SIZE_VARIABLES
from collab.costs import Link
from collab.costs.units import parse_bytes

_MOST_SIZES = 1000


def _sizes(smallest: str, largest: str, factor: float) -> list[int]:
    size, last = float(parse_bytes(smallest)), parse_bytes(largest)
    if not 1 <= size <= last:
        raise ValueError(f"-b must be from 1 byte up to -e, not {smallest} with -e {largest}")
    if not factor > 1:
        raise ValueError(f"-f must be above 1, not {factor:g}")
    sizes: list[int] = []
    while size <= last:
        sizes.append(int(size))
        size *= factor
        if len(sizes) > _MOST_SIZES:
            raise ValueError(f"that makes over {_MOST_SIZES} sizes: choose a larger -f")
    return sizes


def _launched_world(ranks: int | None, device: str | None) -> "collab.Communicator | None":
    """The ranks that a launcher has started, if this process is one of them."""
    tasks = max(int(os.environ.get(name, 0)) for name in RANK_AND_SIZE_VARIABLES.values())
    launched = tasks > 0 or "PMIX_RANK" in os.environ
    # A shell inside an allocation inherits the variables of the one task that it is.
    if not launched or (tasks == 1 and ranks not in (None, 1)):
        return None
    if device is not None:
        os.environ["COLLAB_DEVICE"] = device
    world = collab.world()
    if world.size == 1 < tasks:
        raise ValueError(
            f"srun started {tasks} tasks, but each is rank 0 of 1: give srun the --mpi type that "
            "this MPI needs, such as --mpi=pmi2 or --mpi=pmix"
        )
    return world


def bench(
    collective: Annotated[str, typer.Argument(help="Such as allreduce or alltoall.")] = "allreduce",
    smallest: Annotated[str, typer.Option("-b", "--minbytes", help="The first size.")] = "8",
    largest: Annotated[str, typer.Option("-e", "--maxbytes", help="The last size.")] = "16M",
    factor: Annotated[
        float, typer.Option("-f", "--stepfactor", help="From one size to the next.")
    ] = 2,
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", min=1, help="How many ranks to start.")
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option("-m", "--method", help="Such as fp32,ring,1bit.")
    ] = None,
    transport: Annotated[
        list[str] | None, typer.Option(help="Any of mpi, nccl, cuda-aware and torch.")
    ] = None,
    link: Annotated[
        str | None, typer.Option(help='An emulated link, such as "1 Gbit/s, 50 us".')
    ] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu or cuda.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to time each point.")] = 0.15,
    out: Annotated[
        Path | None, typer.Option("-o", "--out", help="Also save the result, as JSON.")
    ] = None,
) -> None:
    """Time a collective at many sizes. Starts its own ranks, or runs under mpiexec or srun."""
    from collab.algorithms.cases import COLLECTIVES
    from collab.experiments.on_ranks.calls import validate
    from collab.results.logs import format_table
    from collab.results.logs.text import collective_named

    world = _launched_world(ranks, device)
    prints = world is None or world.rank == 0
    try:
        collective, methods = (
            collective_named(collective) or collective,
            split_commas(method) or ["fp32"],
        )
        require_name("collective", collective, COLLECTIVES)
        for name in methods:
            validate(name, name, collective)
        options: dict[str, Any] = {
            "methods": methods,
            "sizes": _sizes(smallest, largest, factor),
            "transports": split_commas(transport) or None,
            "link": link and Link.parse(link),
            "seconds": seconds,
        }
        if world is not None and ranks not in (None, world.size):
            raise ValueError(f"-n is {ranks}, but the launcher started {world.size} ranks")
        if out is not None and prints:
            require_writable(out)
        with ExitStack() as stack, plain_warnings(show=prints):
            cluster = world or stack.enter_context(collab.start(ranks, device or "auto"))
            result = collab.experiments.bandwidth(cluster, collective, **options)
    except (ValueError, collab.PeerError):
        if prints:  # rank 0 has met the same mistake, and once is enough
            raise
        raise typer.Exit(1) from None
    if prints:
        typer.echo(format_table(result), nl=False)
        if out is not None:
            result.save(out)
    if result.meta.get("interrupted"):
        raise typer.Exit(INTERRUPTED)
