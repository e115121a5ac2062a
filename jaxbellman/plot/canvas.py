"""Axes, colours and text for all plots. User text is never parsed as mathtext."""

from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np
from jaxtyping import ArrayLike
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.colorizer import Colorizer, ColorizingArtist
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from jaxbellman.errors import ModelError
from jaxbellman.models.validation import as_array

# The palette of Okabe and Ito, which is distinguishable with any kind of colour vision.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_INFINITY_COLOR = "#8B0000"
_MAX_LABEL_LENGTH = 28


def prepare_axes(ax: Axes | None, size: tuple[float, float] = (7, 4.2)) -> tuple[Figure, Axes]:
    """Return the root figure and the axes. If `ax` is None, create a figure of `size` inches."""
    if ax is None:
        ax = Figure(figsize=size, layout="constrained").add_subplot()
    return cast(Figure, ax.get_figure(root=True)), ax


def check_array(data: ArrayLike, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
    """Return `data` as a float array, which must have one of `shapes`."""
    array = np.asarray(as_array(data, name), float)
    if array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ModelError(f"{name} must have shape {expected}, not {array.shape}.")
    return array


def sample_indices(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices from 0 to `count - 1`."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)


def truncate_label(label: Hashable) -> str:
    text = str(label)
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def label_axes(ax: Axes, xlabel: str, ylabel: str) -> None:
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)


def add_legend(ax: Axes, handles: Sequence[Artist], names: Sequence[str], title: str = "") -> None:
    """Add a legend to the right of the axes."""
    # The texts are set afterwards, because Matplotlib omits a label with a leading underscore.
    placeholders = [" "] * len(handles)
    legend = ax.legend(
        handles, placeholders, title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def build_color_scale(values: np.ndarray, nan_color: str) -> tuple[Colorizer, np.ndarray]:
    """Return a scale over the finite `values`, and the values with ±inf moved just outside it.

    Matplotlib would mask an infinite value, and so draw it like a missing one.
    """
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    margin = high - low or abs(high) or 1
    colormap = colormaps["viridis"].with_extremes(bad=nan_color)
    if np.isinf(values).any():
        colormap = colormap.with_extremes(under=_INFINITY_COLOR, over=_INFINITY_COLOR)
    scale = Colorizer(colormap, Normalize(low, high if high > low else low + margin))
    return scale, np.clip(values, low - margin, high + 2 * margin)


def add_colorbar(ax: Axes, mappable: ColorizingArtist, label: str, values: np.ndarray) -> Colorbar:
    """Add a colour bar, with an arrow at each end at which `values` has an infinity."""
    below, above = np.isneginf(values).any(), np.isposinf(values).any()
    extend = (("neither", "max"), ("min", "both"))[int(below)][int(above)]
    colorbar = ax.figure.colorbar(mappable, ax=ax, fraction=0.05, pad=0.03, extend=extend)
    colorbar.set_label(label, parse_math=False)
    return colorbar


def mark_infinities(ax: Axes, x: np.ndarray, values: np.ndarray) -> dict[str, Artist]:
    """Mark each `x` whose row of `values` holds ±inf on the axes' edge. Returns legend entries."""
    entries: dict[str, Artist] = {}
    for value, height, marker in (-np.inf, 0, "v"), (np.inf, 1, "^"):
        positions = x[(values == value).reshape(x.size, -1).any(axis=1)]
        if positions.size:
            entries[str(value)] = ax.plot(
                positions,
                np.full(positions.size, height),
                marker,
                color=_INFINITY_COLOR,
                transform=ax.get_xaxis_transform(),
                clip_on=False,
            )[0]
    return entries


def get_text_color(background: Sequence[float]) -> str:
    """Return black or white, whichever has more contrast with the RGB colour `background`."""
    return "black" if np.dot(background[:3], (0.299, 0.587, 0.114)) > 0.5 else "white"


def get_format_spec(values: np.ndarray, digits: int = 3) -> str:
    """Return one format for all `values`, with `digits` digits of the largest finite one."""
    magnitude = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    if not 0.01 <= magnitude < 1e5:
        return f"z.{digits - 1}g"
    return f"z.{max(0, digits - 1 - int(np.floor(np.log10(magnitude))))}f"
