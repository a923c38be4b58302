"""Loss or accuracy over a training run, with the compression errors beneath."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import ConnectionPatch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from collab.arguments import require_choice
from collab.costs import format_bytes, format_seconds
from collab.results import provenance
from collab.results.curves import Curve, split
from collab.results.divergence import BLOW_UP, has_diverged, loss_ceiling, steps_before_divergence
from collab.results.outcomes import heading, is_loss, require_metric
from collab.results.plots.colours import GREY, line_styles, without_needless_marker
from collab.results.plots.frame import Frame, bytes_along_x, literal, log_ticks
from collab.results.plots.styles import in_print
from collab.results.provenance import Meta

X_AXES = {
    "step": ("step", "Training step"),
    "bytes": ("total_bytes_sent", "Bytes sent so far"),
    "seconds": ("elapsed_seconds", "Elapsed time (s)"),
}
ERROR_DASHES: dict[str, Any] = {"worker_error_norm": "-", "server_error_norm": ":"}


def _curves(table: pd.DataFrame, meta: Meta) -> list[Curve]:
    by = ("method", "workload", "lr", "world_size", "link")
    return split(table.astype({"loss": float}), meta, by)


def _draw_band(ax: Axes, rows: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    rows = rows[np.isfinite(rows[y]) & np.isfinite(rows[x])]
    steps = rows.groupby("step")
    along, values = steps[x].median(), steps[y]
    if rows["seed"].nunique() > 1:
        shown = (along > 0) | (x != "total_bytes_sent")  # that axis is logarithmic
        band = along[shown], values.min()[shown], values.max()[shown]
        ax.fill_between(*band, color=style["color"], alpha=0.1 if in_print() else 0.18, lw=0)
    if len(along) == 1:
        style |= {"marker": "o", "markevery": None}
    ax.plot(along, values.median(), **style)


def _arrow_off_the_top(ax: Axes, x: float, y: float, colour: str) -> None:
    top = ax.get_xaxis_transform()
    arrow = ConnectionPatch((x, y), (x, 1), "data", top, axesA=ax, arrowstyle="-|>", color=colour)
    arrow.set(mutation_scale=16, linewidth=1.5, zorder=2.5, in_layout=False)
    ax.add_artist(arrow)


def _draw_curve(
    frame: Frame, curve: Curve, x: str, y: str, style: dict[str, Any]
) -> tuple[pd.DataFrame, bool]:
    """Returns the rows that were drawn, and whether any seed diverged."""
    runs = [run.sort_values("step") for _, run in curve.rows.groupby("seed")]
    healthy = [run.iloc[: steps_before_divergence(run["loss"])] for run in runs]
    diverged = [kept for kept, run in zip(healthy, runs, strict=True) if len(kept) < len(run)]
    label = curve.label
    if diverged:
        seeds = f" on {len(diverged)} of {len(runs)} seeds" if len(runs) > 1 else ""
        label += f" (diverged{seeds})"
    survivors = [kept for kept, run in zip(healthy, runs, strict=True) if len(kept) == len(run)]
    _draw_band(frame.ax, pd.concat(survivors or healthy), x, y, label=literal(label), **style)
    for run in diverged:
        run = run.dropna(subset=[x, y])
        frame.ax.plot(run[x], run[y], color=style["color"], linewidth=0.8)
        last = run.tail(1)
        cross: dict[str, Any] = {
            "marker": "X",
            "markersize": 11,
            "markeredgecolor": frame.ax.get_facecolor(),
        }
        frame.ax.plot(last[x], last[y], color=style["color"], linestyle="", zorder=3, **cross)
        off_log_axis = x == "total_bytes_sent" and not last[x].any()
        if is_loss(y) and len(last) and not off_log_axis:
            _arrow_off_the_top(frame.ax, last[x].item(), last[y].item(), style["color"])
    return pd.concat(healthy), bool(diverged)


def _draw_errors(
    frame: Frame, drawn: list[pd.DataFrame], x: str, styles: list[dict[str, Any]]
) -> None:
    panel = frame.panel_beneath()
    keys = []
    for column, dashes in ERROR_DASHES.items():
        for rows, style in zip(drawn, styles, strict=True):
            if (present := rows[column] > 0).any():
                own = {"color": style["color"], "linestyle": dashes}
                own |= {"marker": style["marker"], "markevery": style.get("markevery")}
                own["markersize"] = style.get("markersize")
                _draw_band(panel, rows[present], x, column, **own)
        keys.append(Line2D([], [], color=GREY, linestyle=dashes, label=column.partition("_")[0]))
    panel.set_ylabel("Error norm")
    if not panel.get_lines():
        middle: dict[str, Any] = {"ha": "center", "va": "center", "transform": panel.transAxes}
        panel.text(0.5, 0.5, "No method here carries an error", color=GREY, **middle)
        panel.set_yticks([])
        return
    panel.set_yscale("log")
    log_ticks(panel.yaxis)
    panel.legend(handles=keys, fontsize=frame.size - 3, ncols=2, loc="best")


def _scale_y(ax: Axes, drawn: list[pd.DataFrame], y: str) -> None:
    rows, ceiling = pd.concat(drawn), max(loss_ceiling(rows[y]) for rows in drawn)
    values = rows.loc[np.isfinite(rows[y]), y]
    if y == "accuracy":
        ax.yaxis.set_major_formatter(PercentFormatter(1 if values.max() <= 1 else 100))
    elif is_loss(y) and (values >= 0).all() and values.max() > 1.5 * values[values > 0].min():
        ax.set_yscale("log")
        log_ticks(ax.yaxis)
        if values.max() > ceiling:  # a spike that passed must not flatten everything else
            ax.set_ylim(values[values > 0].min() / 1.3, ceiling)


def _notes(meta: Meta, curves: list[Curve], diverged: bool) -> list[str]:
    notes = provenance.describe(meta)
    seeds = sorted({curve.rows["seed"].nunique() for curve in curves})
    if seeds[-1] > 1:
        number = f"up to {seeds[-1]}" if len(seeds) > 1 else seeds[0]
        notes.append(f"Lines are medians of {number} seeds, and bands their range.")
    if diverged:
        notes.append(
            f"A seed whose loss became NaN, infinite or {BLOW_UP} times its first is drawn apart "
            "and ends in a cross."
        )
    if scale := provenance.shared_setting(meta, "scale"):
        notes.append(f"1-bit scale: {scale}.")
    settings = [part.get("settings") or {} for part in provenance.sources(meta).values()]
    links = [part.get("link") for part in settings] + [curve.key["link"] for curve in curves]
    return notes + [f"The link is emulated: {link}." for link in links if link]


def _ending(curve: Curve, x: str, y: str) -> str:
    runs = [run.sort_values("step") for _, run in curve.rows.groupby("seed")]
    survivors = [run for run in runs if not has_diverged(run["loss"])]
    if not survivors:
        return f"{curve.label} diverged"
    ends = pd.concat([run.dropna(subset=y).tail(1) for run in survivors])
    if ends.empty:
        return f"{curve.label} not measured"
    value, spent = ends[y].median(), ends[X_AXES[x][0]].median()
    share = f"{value / (1 if curve.rows[y].max() <= 1 else 100):.1%}"
    words = f"{curve.label} {share if y == 'accuracy' else f'{value:.3g}'}"
    if x != "step":
        words += f" after {(format_bytes if x == 'bytes' else format_seconds)(spent)}"
    lost = len(runs) - len(survivors)
    return f"{words} (diverged on {lost} of {len(runs)} seeds)" if lost else words


def finding(table: pd.DataFrame, meta: Meta, x: str, y: str) -> str:
    """Where each line ends."""
    endings = provenance.listed([_ending(curve, x, y) for curve in _curves(table, meta)])
    return f"Final {heading(y).lower()}: {endings}."


def draw(
    table: pd.DataFrame,
    meta: Meta,
    ax: Axes | None,
    *,
    x: str,
    y: str,
    errors: bool,
    footnote: bool,
    target: float | None = None,
) -> Axes:
    """See `ConvergenceResult.plot`."""
    require_choice("x", x, X_AXES)
    require_metric(table, y, target)
    column, x_label = X_AXES[x]
    if table[column].isna().all():
        raise ValueError(f"this result has no {column} to draw")
    curves = _curves(table, meta)

    frame = Frame(ax, height=7 if errors else 5.6)
    ax = frame.ax
    styles = line_styles(ax, [str(curve.key["method"]) for curve in curves])
    colours = [style["color"] for style in styles]
    # Beneath, dashes tell worker from server, so only markers can tell apart lines of one colour.
    # The lines above then have them too, which puts them in the legend.
    styles = [
        style | {"markevery": 0.12}
        if errors and colours.count(style["color"]) > 1 and not in_print()
        else without_needless_marker(style)
        for style in styles
    ]
    outcomes = [
        _draw_curve(frame, curve, column, y, style)
        for curve, style in zip(curves, styles, strict=True)
    ]
    drawn = [rows for rows, _ in outcomes]
    if errors:
        _draw_errors(frame, drawn, column, styles)

    if target is not None:
        ax.axhline(target, color=GREY, linewidth=0.8, label=f"target {target:g}")
    _scale_y(ax, drawn, y)
    if x == "bytes" and any((rows[column] > 0).any() for rows in drawn):
        bytes_along_x(ax)
    elif x == "step":
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set_ylabel(literal(heading(y)))
    frame.bottom.set_xlabel(x_label)
    workload = provenance.shared_setting(meta, "workload")
    frame.title(f"Training on {workload}" if workload else "Training")
    frame.legend()
    if footnote:
        frame.footnote(_notes(meta, curves, any(diverged for _, diverged in outcomes)))
    return ax
