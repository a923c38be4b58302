"""`collab plan`: rank the ways to split a transformer over GPUs. Needs no MPI and no GPU."""

from pathlib import Path
from typing import Annotated, Any

import typer

from collab.cli.common import plain_warnings, split_commas


def _several(what: str) -> Any:
    return typer.Option(help=f"{what}; several with commas.", show_default=False)


def _number(option: str, word: str) -> int:
    if not word.isdecimal():
        raise ValueError(f"--{option} takes whole numbers, not {word!r}")
    return int(word)


def plan(
    model: Annotated[
        str, typer.Argument(help="A name such as llama3-70b, or a Hugging Face config.json.")
    ],
    gpus: Annotated[int, typer.Option("--gpus", "-n", help="How many GPUs.")],
    machine: Annotated[
        str, typer.Option("--machine", "-m", help="A preset's name, or a saved machine's file.")
    ] = "dgx-h100",
    network: Annotated[
        str | None, typer.Option(help='Another port for each node, such as "25 Gbit/s".')
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="Another GPU: a100, h100 or b200.")] = None,
    batch: Annotated[
        int | None, typer.Option(help="Sequences in a step; by default 4M tokens or more.")
    ] = None,
    sequence: Annotated[int | None, typer.Option(help="Tokens in a sequence.")] = None,
    data: Annotated[list[str] | None, _several("Only this data-parallel size")] = None,
    tensor: Annotated[list[str] | None, _several("Only this tensor-parallel size")] = None,
    pipeline: Annotated[list[str] | None, _several("Only this many stages")] = None,
    context: Annotated[list[str] | None, _several("Only this context-parallel size")] = None,
    zero: Annotated[list[str] | None, _several("Only this stage of ZeRO, from 0 to 3")] = None,
    recompute: Annotated[list[str] | None, _several("none, selective or full")] = None,
    compression: Annotated[list[str] | None, _several("none, 1bit or diloco")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many layouts to print.")] = 10,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="Save the result as .json or .csv, or draw it as .png."),
    ] = None,
) -> None:
    """Predict the step time, memory and MFU of every layout of a model, and print the best."""
    from collab.simulation import Machine, layouts

    is_file = Path(machine).suffix or Path(machine).is_file()
    target = Machine.load(machine) if is_file else Machine.named(machine)
    if changes := {name: v for name, v in (("network", network), ("gpu", gpu)) if v is not None}:
        target = target.replace(**changes)
    if target.gpu is None:
        raise ValueError(f"{machine} names no GPU; pass --gpu")
    counts = {
        "data": data,
        "tensor": tensor,
        "pipeline": pipeline,
        "context": context,
        "zero": zero,
    }
    chosen: dict[str, Any] = {
        **{name: [_number(name, word) for word in split_commas(v)] for name, v in counts.items()},
        "recompute": split_commas(recompute),
        "compression": split_commas(compression),
    }
    options = {name: values for name, values in chosen.items() if values}
    with plain_warnings():
        result = layouts(model, target, gpus=gpus, batch=batch, sequence=sequence, **options)
    typer.echo(result.text(top))
    if out and out.suffix.lower() == ".json":
        result.save(out)
    elif out:
        import matplotlib

        matplotlib.use("agg")
        result.export(out, top=top)
