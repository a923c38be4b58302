"""Results that rank the ways to split a model over GPUs. Every number in them is a prediction."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from collab.arguments import require_choice, require_count
from collab.costs.units import format_seconds
from collab.results import printing, provenance
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

AXES = ("data", "tensor", "pipeline", "context")
SPLIT = (*AXES, "zero", "recompute", "compression", "micro_batch", "chunks")
# A step is the sum of these. Those named for an axis are its communication that nothing hides.
PARTS = ("compute", "recompute", "tensor", "context", "pipeline", "bubble", "data")


def gigabytes(size: float) -> str:
    """In powers of ten, as a GPU's memory is sold."""
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"


def _name(row: Any) -> str:
    """Such as "data 16, tensor 8, ZeRO-1", with nothing of what is not used."""
    words = [f"{axis} {row[axis]}" for axis in AXES if row[axis] > 1]
    words += [f"ZeRO-{row['zero']}"] if row["zero"] else []
    words += [f"{row['recompute']} recompute"] * (row["recompute"] != "none")
    words += [row["compression"]] * (row["compression"] != "none")
    return ", ".join(words) or "one GPU"


class LayoutsResult(Result):
    """One row for each layout: the quickest first, and those that do not fit last."""

    required_columns = (
        *SPLIT,
        *("seconds", "mfu", "memory_bytes", "fits", "bound"),
        *(f"{part}_seconds" for part in PARTS),
    )

    def best(self, by: str) -> Self:
        """The best layout for each value of one column, such as "tensor", in that value's order."""
        require_choice(
            "by", by, [name for name in (*SPLIT, "bound", "source") if name in self.table]
        )
        table = self.complete_table()
        table["cost"] = table["seconds"].where(table["fits"], table["memory_bytes"])
        ranked = table.sort_values(["fits", "cost"], ascending=[False, True]).drop(columns="cost")
        return type(self)(ranked.drop_duplicates(by).sort_values(by), self.meta)

    def summary(self, top: int = 10) -> pd.DataFrame:
        """The first rows, in words."""
        rows = self._first(top)
        columns = {
            "layout": rows.apply(_name, axis=1),
            "micro-batch": rows["micro_batch"],
            "chunks": rows["chunks"],
            "step": rows["seconds"].map(format_seconds),
            "MFU": rows["mfu"].map("{:.0%}".format),
            "memory": rows["memory_bytes"].map(gigabytes),
            "bound by": rows["bound"],
        }
        return pd.DataFrame(({"source": rows["source"]} if "source" in rows else {}) | columns)

    def text(self, top: int = 10) -> str:
        """The summary under its heading, with how far to trust it."""
        rows = self.summary(top).to_string(index=False)
        return "\n\n".join([f"{self._heading()}.", rows, *provenance.describe(self.meta)])

    def plot(self, ax: Axes | None = None, *, top: int = 10, footnote: bool = True) -> Axes:  # type: ignore[override]
        """Draw the first layouts as bars, each split by where its step goes."""
        from collab.results.plots.layouts import draw

        words, rows = self.summary(top), self._first(top)
        parts = pd.DataFrame({part: rows[f"{part}_seconds"] for part in PARTS})
        notes = provenance.describe(self.meta) if footnote else []
        return draw(parts, words, f"Predicted: {self._subject()}", notes, ax)

    def _first(self, top: int) -> pd.DataFrame:
        """Of each source, or a sum of results would show only the first of them."""
        table, top = self.complete_table(), require_count("top", top)
        return table.groupby("source").head(top) if "source" in table else table.head(top)

    def _subject(self) -> str:
        model, gpus, batch, sequence = (
            provenance.shared_setting(self.meta, name)
            for name in ("model", "gpus", "batch", "sequence")
        )
        if None in (model, gpus, batch, sequence):
            return "several models or jobs"
        return f"{model} on {provenance.count(gpus, 'GPU')}, {batch:,} sequences of {sequence:,}"

    def _heading(self) -> str:
        fitting = int(self.complete_table()["fits"].sum())
        return (
            f"Predicted steps of {self._subject()}: {fitting:,} of {len(self.table):,} layouts fit"
        )

    def _printed_table(self, **options: Any) -> printing.Printed:
        return super()._printed_table(**options)._replace(notes=[f"{self._heading()}."])

    def _finding(self, top: int = 10, **options: Any) -> str:
        rows = self._first(top)
        if not rows["fits"].any():
            return "None of these layouts fits in memory."
        row = rows[rows["fits"]].nsmallest(1, "seconds").iloc[0]
        return (
            f"The quickest that fits is {_name(row)}: {format_seconds(row['seconds'])} a step, at "
            f"{row['mfu']:.0%} MFU and {gigabytes(row['memory_bytes'])}."
        )

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        about = escape(" ".join(provenance.describe(self.meta)))
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self._heading())}.</b> '
            f"{about}</p>{self.summary().to_html(index=False, border=0)}</div>"
        )
