"""The report as a plot of size against quality."""

import io
import math
from collections import defaultdict
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from kvtrie.evaluation.rows import RECOMPUTED
from kvtrie.evaluation.summary import Figures
from kvtrie.evaluation.wording import cache_name, printable
from kvtrie.offline.promises import CAPS

_OURS, _MUTED = "#d1342f", "#6b7280"

# The colour and marker of each family. Its later curves are hollow, with broken lines.
_LOOKS = {
    "predictive": (_OURS, "o"),
    "turbo": ("#e58a1f", "X"),
    "KVTC": ("#1f63b5", "s"),
    "TurboQuant": ("#30343b", "D"),
    "KIVI": ("#2f9461", "^"),
    "GEAR": ("#8d6e4a", "v"),
    "CacheGen": ("#8659b5", "P"),
    "CommVQ": ("#1ba3b0", "p"),
    "AQUA-KV": ("#7a8f1e", "<"),
    "KVSharer": ("#c76fa6", "h"),
    "fp8": (_MUTED, "*"),
}
_LINES = ("-", "--", ":")

_STYLE = {
    "font.size": 10,
    "text.parse_math": False,  # A model's name may hold dollar signs.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "kvtrie",  # The same figures give the same file.
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def plot(report: Figures, file_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 5.6), layout="constrained", facecolor="white")
        axes = figure.add_subplot(xscale="log", yscale="log")
        rows = [row | {"kl": row.get(f"{RECOMPUTED}kl", row["kl"])} for row in report["rows"]]
        _draw_curves(axes, [row for row in rows if 0 < row["kl"]["value"] < math.inf])
        _draw_lossless(axes, [row for row in report["rows"] if row.get("bit_exact")])
        _draw_frame(axes, report)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside right center", frameon=False, fontsize=9, handlelength=2.6)
        contents = io.BytesIO()
        figure.savefig(contents, format=file_format, dpi=160, metadata={"Date": None})
    return contents.getvalue()


def _draw_curves(axes: Any, rows: list[Figures]) -> None:
    families: dict[str, dict[str, list[Figures]]] = {family: defaultdict(list) for family in _LOOKS}
    for row in rows:
        if (family := row["curve"].replace(",", " ").split()[0]) in families:
            families[family][row["curve"]].append(row)
    for family, curves in families.items():
        colour, marker = _LOOKS[family]
        headline = family == "predictive"
        # The first lies on top, or a curve that nearly matches it would hide its markers.
        for index, (name, points) in enumerate(curves.items()):
            points.sort(key=lambda row: row["ratio"]["value"])
            ratios, divergences = ([row[field]["value"] for row in points] for field in ("ratio", "kl"))
            axes.plot(
                ratios,
                divergences,
                label=f"kvtrie {name}" if points[0]["ours"] else name,
                color=colour,
                marker=marker,
                markersize=8 if headline else 5.5,
                markerfacecolor="white" if index else colour,
                linestyle="none" if len(points) == 1 or "mixed" in name else _LINES[index],
                linewidth=2.6 if headline else 1.2,
                zorder=(4 if points[0]["ours"] else 3) + (index == 0) / 2,
            )
            for row in points:
                if row["kl"]["low"]:
                    ends = row["kl"]["low"], row["kl"]["high"]
                    axes.vlines(row["ratio"]["value"], *ends, color=colour, linewidth=1, alpha=0.45)
                if name == "predictive":
                    label, place = (
                        f"{row['name']}, {row['ratio']['value']:.0f}x",
                        (row["ratio"]["value"], row["kl"]["value"]),
                    )
                    axes.annotate(label, place, (9, -11), textcoords="offset points", color=colour, weight="bold")


def _draw_lossless(axes: Any, rows: list[Figures]) -> None:
    """A logarithmic axis has no place for zero, so these sit on its floor."""
    if rows:
        ratios = [row["ratio"]["value"] for row in rows]
        look = {"color": _OURS, "marker": "^", "linestyle": "none", "markersize": 8, "clip_on": False, "zorder": 4}
        axes.plot(ratios, [0] * len(rows), transform=axes.get_xaxis_transform(), label="kvtrie exact (KL 0)", **look)


def _draw_frame(axes: Any, report: Figures) -> None:
    for quality, cap in CAPS.items():
        axes.axhline(cap, color=_MUTED, linewidth=0.7, linestyle=(0, (2, 4)), zorder=1)
        place = {"xycoords": axes.get_yaxis_transform(), "xytext": (4, 2), "textcoords": "offset points"}
        axes.annotate(f"cap for {quality}", (0, cap), color=_MUTED, fontsize=8, **place)
    axes.set_xlim(0.95, 2.6 * max(row["ratio"]["value"] for row in report["rows"]))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis, suffix in ((axes.xaxis, "x"), (axes.yaxis, "")):
        axis.set_major_formatter(FuncFormatter(lambda value, _, suffix=suffix: f"{value:g}{suffix}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color="#eceef1", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.set_xlabel(f"Times smaller than {cache_name(report)}, every byte counted (further right is better)")
    axes.set_ylabel("KL divergence of the next tokens, nats (lower is better)")
    axes.set_title(f"KV cache size against quality: {printable(report['model'])}", loc="left", weight="bold", pad=22)
    recomputed = f", the last {count} recomputed for every codec" if (count := report["recomputed_tokens"]) else ""
    method = (
        f"{report['documents']} documents of {report['prefix_tokens']:,} tokens{recomputed}. "
        f"Bars are {report['confidence']:.0%} confidence intervals."
    )
    axes.annotate(method, (0, 1), (0, 7), xycoords="axes fraction", textcoords="offset points", color=_MUTED)
