"""A table of measurements, with what was measured and on what."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pandas as pd

from collab.arguments import as_list
from collab.files import write_atomically
from collab.results import printing, provenance, storage

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# `Result(table, meta)` makes the subclass listed here for `meta["kind"]`.
KINDS = {
    "bandwidth": "collab.results.bandwidth:BandwidthResult",
    "buckets": "collab.results.buckets:BucketResult",
    "convergence": "collab.results.convergence:ConvergenceResult",
    "dry_run": "collab.results.dry_run:DryRunResult",
    "expert_load": "collab.results.expert_load:ExpertLoadResult",
    "layouts": "collab.results.layouts:LayoutsResult",
    "memory": "collab.results.memory:MemoryResult",
    "pipeline": "collab.results.pipeline:PipelineResult",
    "prediction": "collab.results.prediction:PredictionResult",
    "roofline": "collab.results.roofline:RooflineResult",
    "step_model": "collab.results.step_model.result:StepModelResult",
    "step_time": "collab.results.step_time:StepTimeResult",
    "trace": "collab.results.trace:TraceResult",
}


class Result:
    """A tidy DataFrame, `table`, and a dict, `meta`, of its kind, settings and environment.

    `a + b` holds the rows of both, told apart by a `source` column.
    """

    required_columns: ClassVar[tuple[str, ...]] = ()
    # What a row is taken to say in an optional column that it lacks.
    column_defaults: ClassVar[dict[str, Any]] = {}

    def __new__(cls, table: Any = None, meta: Mapping[str, Any] | None = None) -> Self:
        kind = meta.get("kind") if isinstance(meta, Mapping) else None
        known = cls is Result and isinstance(kind, str) and kind in KINDS
        return super().__new__(resolve_name(KINDS[str(kind)]) if known else cls)

    def __init__(self, table: Any, meta: Mapping[str, Any] | None = None) -> None:
        self.table = storage.without_index(pd.DataFrame(table))
        self.meta: dict[str, Any] = dict(meta or {})

    def plot(self, ax: Axes | None = None, **options: Any) -> Axes:
        """Draw on `ax`, or on a new figure, and return the Axes. Options depend on the kind."""
        raise ValueError(
            f"a result of kind {self.meta.get('kind')!r} has no plot; "
            f"meta['kind'] must be one of {', '.join(KINDS)}. If a newer collab made it, upgrade"
        )

    def save(self, path: str | PathLike[str]) -> Path:
        """Write a JSON file for `collab.load`. It replaces an older result, and no other file."""
        return storage.write(path, self.table, self.meta)

    def export(
        self,
        path: str | PathLike[str],
        style: str = "notebook",
        *,
        view: str | None = None,
        title: str | None = None,
        **options: Any,
    ) -> Path:
        """Write the plot as .svg, .pdf or .png, or a table as .csv, .tex or .md. Returns the path.

        `style` is "notebook", "slide", "paper" or "dark". `options` are `xlabel`, `ylabel`, `size`
        in inches, and those of `plot`, or with `view="traffic"` of `plot_traffic`; for .tex and .md
        they are those of `to_latex`. `title` is a headline above the plot's own title, which
        `title=""` and the paper style leave out. An older file survives if this fails.
        """
        from collab.results.export import content

        return write_atomically(path, content(self, Path(path), style, view, options, title))

    def to_latex(self, *, title: str | None = None, **options: Any) -> str:
        """The summary, or the table if there is none, as a LaTeX table with a caption.

        `options` are `columns`, a list to keep or a dict that also gives their headings;
        `footnote=False`, for no words on how it was measured; and those of `summary`.
        """
        from collab.results.export import printed

        return printed(self, ".tex", title, **options)

    def to_markdown(self, *, title: str | None = None, **options: Any) -> str:
        """As `to_latex`, in Markdown."""
        from collab.results.export import printed

        return printed(self, ".md", title, **options)

    def caption(self, *, view: str | None = None, title: str | None = None, **options: Any) -> str:
        """Words to put under `plot(**options)`: its subject, its finding, and how it was made."""
        from collab.results.export import words

        return words(self, view, options, title).caption

    def alt_text(self, *, view: str | None = None, title: str | None = None, **options: Any) -> str:
        """`plot(**options)` for someone who cannot see it: its axes, its series, its finding."""
        from collab.results.export import words

        return words(self, view, options, title).alt_text

    def labelled(self, label: str) -> Self:
        """The same measurements under a name of your choice, for legends and footnotes."""
        if len(provenance.sources(self.meta)) > 1:
            raise ValueError("this result has several sources; label each before adding them")
        (meta,) = provenance.sources(self.meta).values()
        table = self.table.drop(columns="source", errors="ignore")
        return type(self)(table, {**meta, "label": str(label)})

    def where(self, **values: Any) -> Self:
        """The rows with these values: `where(method=["fp32", "1bit"], world_size=4)`."""
        table = self.table
        for name, value in values.items():
            if name not in table:
                raise ValueError(f"no column {name!r}; there are {list(table.columns)}")
            keep = table[name].isin(as_list(value))
            if not keep.any():
                present = table[name].drop_duplicates().head(20).tolist()
                raise ValueError(f"no row has {name}={value!r}; there are {present}")
            table = table[keep]
        meta = dict(self.meta)
        if "sources" in meta and "source" in table:
            meta["sources"] = {name: meta["sources"][name] for name in table["source"].unique()}
        return type(self)(table, meta)

    def __add__(self, other: Result) -> Self:
        if not isinstance(other, Result):
            return NotImplemented
        kind, other_kind = self.meta.get("kind"), other.meta.get("kind")
        if kind != other_kind:
            raise ValueError(f"a {kind} result and a {other_kind} result cannot be combined")
        tables = []
        sources: dict[str, Any] = {}
        columns = {*self.table, *other.table}
        for part in (self, other):
            renamed = {}
            for name, meta in provenance.sources(part.meta).items():
                renamed[name] = provenance.unused_name(name, sources)
                sources[renamed[name]] = meta
            combined = "sources" in part.meta
            source = part.table["source"].map(renamed) if combined else next(iter(renamed.values()))
            absent = columns - {*part.table}
            defaults = {name: v for name, v in self.column_defaults.items() if name in absent}
            tables.append(part.table.assign(**defaults, source=source))
        filled = [table for table in tables if len(table)] or tables
        return type(self)(pd.concat(filled, ignore_index=True), {"kind": kind, "sources": sources})

    def __radd__(self, other: object) -> Self:
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def complete_table(self) -> pd.DataFrame:
        """A copy of the table with the gaps in its optional columns filled in."""
        if self.table.empty:
            raise ValueError("this result has no rows")
        if missing := [name for name in self.required_columns if name not in self.table]:
            raise ValueError(f"a {self.meta.get('kind')} result needs the columns {missing}")
        table = self.table.copy()
        for name, default in self.column_defaults.items():
            if name not in table:
                table[name] = default
            elif isinstance(default, float):
                table[name] = table[name].astype(float).fillna(default)
            else:
                column = table[name].astype(object)
                table[name] = column.where(column.notna(), default).astype(type(default))
        return table

    def _one_source(self, table: pd.DataFrame, what: str) -> pd.DataFrame:
        """`table`, for a view that shows one `what` and so cannot take a sum of results."""
        if "source" in table and len(names := table["source"].unique()) > 1:
            raise ValueError(
                f"this view shows one {what}, and the result has {len(names)}: "
                f"choose one, as in .where(source={names[0]!r})"
            )
        return table

    def _finding(self, **options: Any) -> str:
        """What the numbers show, in a sentence or two, for the caption and the alt text.

        `options` are those that `plot` was given, and `view` if there is one. The title, axes,
        legend and footnote are read from the plot itself, so they are not repeated here.
        """
        return ""

    def _printed_table(self, **options: Any) -> printing.Printed:
        """What `to_latex` and `to_markdown` set."""
        if hasattr(self, "summary"):
            rows = self.summary(**options)
        elif options:
            raise TypeError(f"a table of this result takes no option {next(iter(options))!r}")
        else:
            rows = self.table
        if rows.index.names == [None] and rows.index.dtype.kind != "i":
            rows = rows.rename_axis("")  # or these labels would be dropped, as row numbers are
        cells = printing.as_text(storage.without_index(rows))
        headings = {name: str(name) for name in cells if (cells[name] != "").any()}
        return printing.Printed(cells, headings, list(getattr(rows, "notes", ())))

    def _heading(self) -> str:
        return f"{self.meta.get('kind', 'A')} result, {len(self.table)} rows".capitalize()

    def __repr__(self) -> str:
        rows = self.table.to_string(max_rows=12, index=False)
        return "\n".join([self._heading(), *provenance.describe(self.meta), rows])

    def _repr_html_(self) -> str:
        rows = self.table.to_html(max_rows=20, index=False, border=0, float_format="{:.4g}".format)
        about = escape(" ".join(provenance.describe(self.meta)))
        # These classes stop MathJax from reading "$" in a label as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{escape(self._heading())}.</b> {about}</p>{rows}</div>"
        )


def load(path: str | PathLike[str]) -> Result:
    """Read a file that `Result.save` wrote. Nothing in the file is executed."""
    return Result(*storage.read(path))
