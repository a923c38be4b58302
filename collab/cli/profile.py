"""`collab profile`: write an IPython profile that starts the engines on other nodes."""

from typing import Annotated

import typer

from collab.cli.common import split_commas
from collab.errors import ClusterError

_MPI, _SLURM = "With --launcher mpi", "With --launcher slurm"


def profile(
    name: Annotated[str, typer.Argument(help="The profile's name, for ipcluster --profile.")],
    launcher: Annotated[
        str, typer.Option(metavar="mpi|slurm", help="Start the ranks with mpiexec, or as a job.")
    ] = "mpi",
    interface: Annotated[
        str | None,
        typer.Option(
            help="The interface of this machine, such as ib0, or its address, on which the nodes "
            "reach it. Needed for Slurm and for other hosts."
        ),
    ] = None,
    gpus_per_node: Annotated[int | None, typer.Option(help="One for each rank.")] = None,
    module: Annotated[
        list[str] | None,
        typer.Option("--module", "--modules", help="Modules to load; repeat it, or use commas."),
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable for the engines.")
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(help="One more argument for sbatch or mpiexec, as in --option=--qos=debug."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a profile's settings, keeping a backup.")
    ] = False,
    hosts: Annotated[
        list[str] | None,
        typer.Option(help="Such as gpu1,gpu2. By default, this machine.", rich_help_panel=_MPI),
    ] = None,
    partition: Annotated[
        str | None, typer.Option(help="The partition to queue in.", rich_help_panel=_SLURM)
    ] = None,
    account: Annotated[
        str | None, typer.Option(help="The account to charge.", rich_help_panel=_SLURM)
    ] = None,
    time: Annotated[
        str | None, typer.Option(help="The time limit, such as 1:30:00.", rich_help_panel=_SLURM)
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(help="By default, enough for a GPU each.", rich_help_panel=_SLURM)
    ] = None,
    cpus_per_rank: Annotated[
        int | None, typer.Option(help="Cores, and so threads.", rich_help_panel=_SLURM)
    ] = None,
    srun_mpi: Annotated[
        str | None,
        typer.Option(
            help="For srun --mpi. By default pmix with Open MPI, else pmi2.", rich_help_panel=_SLURM
        ),
    ] = None,
) -> None:
    """Write an IPython profile that runs the engines on other hosts, or as a Slurm job."""
    from collab.cluster.remote import profiles
    from collab.cluster.remote.nodes import Nodes

    if bare := [word for word in env or () if "=" not in word]:
        raise ValueError(f"--env takes NAME=VALUE, not {bare[0]!r}")
    settings = Nodes(
        launcher,
        interface=interface,
        hosts=split_commas(hosts),
        partition=partition,
        account=account,
        time=time,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        cpus_per_rank=cpus_per_rank,
        srun_mpi=srun_mpi,
        modules=split_commas(module),
        env=dict(word.split("=", 1) for word in env or ()),
        options=option or [],
    )
    folder, n = profiles.write(name, settings, force), settings.usual_size()
    typer.echo(
        f"Wrote {folder / 'ipcluster_config.py'}\n\n"
        f"  In a shell:      ipcluster start --profile {name} -n {n}\n"
        f'  In a notebook:   collab.connect(profile="{name}")\n'
        f'  Both at once:    collab.start({n}, profile="{name}")\n'
        f"  For the lessons: export COLLAB_PROFILE={name}"
    )
    try:
        settings.address()
    except ClusterError as error:  # it may be meant for another login node
        typer.echo(f"\nThis profile cannot start here: {error}", err=True)
