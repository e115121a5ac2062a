"""The tables and the chart of a benchmark run."""

from statistics import geometric_mean

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

_DISPLAY_NAMES = {
    "quantecon": "QuantEcon",
    "mdptoolbox": "pymdptoolbox",
    "jaxopt": "JAXopt",
    "optimistix": "Optimistix",
    "mdpax": "MDPax",
    "storm": "Storm",
}


def format_tables(rows):
    """Return Markdown tables of warm times and speedups, then of setup times and memory."""
    versions = [run["setting"] for run in rows[0]["ours"]]
    header = ["Workload", "Fastest peer", "Its time", *versions, "Target"]
    speed_table = _format_table(header, map(_format_speed_row, rows))
    header = ["Workload", "Construction", "First call", "Peak memory", "Of which the solve"]
    cost_table = _format_table(header, map(_format_cost_row, rows))
    compared = [row for row in rows if row["headline"] and _get_fastest_peer(row)]
    means = [
        f"{geometric_mean(_compute_ratios(row)[i] for row in compared):.1f} on {version}"
        for i, version in enumerate(versions if compared else ())
    ]
    summary = f"Geometric mean of the {len(compared)} headline ratios: {', '.join(means)}.\n\n"
    summary = summary if compared else ""
    return f"{speed_table}\n{summary}Ours, then the fastest peer's:\n\n{cost_table}"


def plot_ratios(rows):
    """Return a figure of each workload's speedup over the fastest peer, and its target."""
    rows = [row for row in rows if _get_fastest_peer(row)]
    figure = Figure((7.5, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes, positions = figure.subplots(), range(len(rows))
    axes.axvline(1, color="0.3", linewidth=1)
    for i, run in enumerate(rows[0]["ours"] if rows else ()):
        ratios = [_compute_ratios(row)[i] for row in rows]
        axes.plot(ratios, positions, "oD"[i], markersize=6 - 2 * i, label=run["setting"])
    axes.plot([row["target"] for row in rows], positions, "k|", markersize=11, label="Target")
    axes.set(xscale="log", xlabel="Times as fast as the fastest peer", ylim=(len(rows), -1))
    axes.set_yticks(positions, [row["title"] for row in rows])
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(color="0.9")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def _get_fastest_peer(row):
    finished = [run for run in row["peers"] if "seconds" in run]
    return min(finished, key=lambda run: (not run["near"], run["seconds"]), default=None)


def _compute_ratios(row):
    return [_get_fastest_peer(row)["seconds"] / run["seconds"] for run in row["ours"]]


def _format_speed_row(row):
    def format_time(run):
        error_note = f" (error {run['error']:.0e})" if not run["error"] <= row["tol"] else ""
        return _format_seconds(run["seconds"]) + error_note

    own_cells, peer = list(map(format_time, row["ours"])), _get_fastest_peer(row)
    if not peer:
        return [row["title"], "", "", *own_cells, ""]
    own_cells = [
        f"{text}, **{ratio:.1f}×**"
        for text, ratio in zip(own_cells, _compute_ratios(row), strict=True)
    ]
    name = f"{_DISPLAY_NAMES.get(peer['solver'], peer['solver'])} ({peer['setting']})"
    return [row["title"], name, format_time(peer), *own_cells, f"{row['target']:g}"]


def _format_cost_row(row):
    runs = list(filter(None, (row["ours"][0], _get_fastest_peer(row))))
    times = [
        " / ".join(_format_seconds(run[key]) for run in runs) for key in ("construction", "first")
    ]
    sizes = [
        " / ".join(f"{run[key] / 1e6:,.0f}" for run in runs) + " MB"
        for key in ("peak_bytes", "solve_bytes")
    ]
    return [row["title"], *times, *sizes]


def _format_seconds(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def _format_table(header, body):
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))
