"""The figure of lesson 3's exercise 3: several rates, with the errors beneath."""

import matplotlib.pyplot as plt
import pandas as pd

from collab.results import Result


def test_every_marker_in_the_panel_of_errors_is_in_the_legend():
    rows = [
        {"method": "1bit", "lr": lr, "step": step, "loss": lr / step, "worker_error_norm": lr}
        for lr in (0.03, 0.1, 0.3)
        for step in (1, 2, 3)
    ]
    ax = Result(pd.DataFrame(rows), {"kind": "convergence"}).plot(errors=True)
    plt.close(ax.figure)
    legend, panel = ax.get_legend(), ax.figure.axes[1]
    keys = zip(legend.legend_handles, legend.get_texts(), strict=True)
    named = {key.get_marker(): text.get_text() for key, text in keys}
    drawn = {line.get_marker(): f"lr {line.get_ydata()[0]:g}" for line in panel.get_lines()}
    assert len(drawn) == 3
    assert drawn == named
