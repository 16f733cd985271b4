"""The report as plain text."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from kvtrie.evaluation.rows import RECOMPUTED
from kvtrie.evaluation.summary import Figures
from kvtrie.evaluation.wording import cache_name, printable, with_margin

Column = tuple[str, Callable[[Figures], str]]


def _column(title: str, field: str, decimals: int, scale: float = 1.0) -> Column:
    return title, lambda row: with_margin(row.get(field), decimals, scale)


def _warning(row: Figures) -> str:
    if row.get("bit_exact") is False:
        return "NOT BIT-EXACT"
    if over := row.get("over_cap"):
        return f"OVER CAP {row['cap']}" + ("" if "kl" in over else " when cut")
    return ""


_NAME: Column = ("codec", lambda row: row["name"])
_RATIO = _column("ratio", "ratio", 2)
_KL = _column("KL", "kl", 4)
_CUT_KL = _column("KL, cut", "cut_kl", 4)
_OVER_TURBOQUANT = _column("KL / TurboQuant's", "kl_over_turboquant", 2)
_WARNING: Column = ("", _warning)
_GUARD: Column = (
    "frames: refined, other codec, all",
    lambda row: "{refined_frames:,}, {fallback_frames:,}, {frames:,}".format_map(row) if "frames" in row else "",
)
_QUALITY = (
    _NAME,
    _column("kB", "bytes", 0, 1e-3),
    _RATIO,
    _KL,
    _CUT_KL,
    _column("KL from bf16", "bf16_kl", 4),
    _column("top-1", "top1", 3),
    _column("perplexity", "perplexity", 2),
    _column("/ original's", "perplexity_over_original", 3),
    _column("recall", "recall", 2),
    _column("recall loss", "recall_loss", 2),
    _WARNING,
)
_RECOMPUTED = (
    _NAME,
    _RATIO,
    _column("KL", f"{RECOMPUTED}kl", 4),
    _column("KL, cut", f"{RECOMPUTED}cut_kl", 4),
    _column("recall", f"{RECOMPUTED}recall", 2),
    _column("recall loss", f"{RECOMPUTED}recall_loss", 2),
)
_ANSWERS = (
    ("hits", lambda row: row["hits"]),
    _NAME,
    _RATIO,
    _column("KL", "answer_kl", 4),
    _column("/ TurboQuant's", "answer_kl_over_turboquant", 2),
    _column("loss", "answer_loss", 2),
    _column("right", "right", 3),
    _column("less the original's", "right_less_original", 3),
    ("lost", lambda row: str(row["lost"])),
    _column("KL, recomputed", f"{RECOMPUTED}answer_kl", 4),
    _column("right, recomputed", f"{RECOMPUTED}right", 3),
)
_OURS = (
    _NAME,
    _OVER_TURBOQUANT,
    _column("when cut", "cut_kl_over_turboquant", 2),
    _column("recall loss / its", "recall_loss_over_turboquant", 2),
    _column("encode, GB/s", "encode_gb_s", 2),
    _column("decode, GB/s", "decode_gb_s", 2),
    _column("hand-off, Gbit/s", "hand_off_break_even_gbit_s", 2),
    _column("read, Gbit/s", "read_break_even_gbit_s", 2),
    _GUARD,
)
_AGAINST_KVTC = (
    _NAME,
    _column("share of bytes", "share_of_bytes", 2),
    ("against", lambda row: row["form"] or "nothing: its KL is outside KVTC's curves"),
)
_BREAKDOWN = (_NAME, _RATIO, _KL, _CUT_KL, _OVER_TURBOQUANT, _column("recall loss", "recall_loss", 2), _GUARD, _WARNING)


def _table(heading: str, columns: Sequence[Column], rows: Sequence[Figures]) -> str:
    """Columns with nothing in them are left out."""
    filled = [[title, *cells] for title, cell in columns if any(cells := [cell(row) for row in rows])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in filled]
    return "\n".join([heading, *(f"  {'  '.join(line)}".rstrip() for line in zip(*padded, strict=True))])


def tables(report: Figures) -> str:
    return "\n\n".join(_sections(report))


def _sections(report: Figures) -> Iterator[str]:
    yield _table(
        f"{printable(report['model'])}: {report['documents']} documents, {report['prefix_tokens']:,} tokens coded and "
        f"{report['continuation_tokens']} read. Ratios are against {cache_name(report)}, KL is in nats, and ± is a "
        f"{report['confidence']:.0%} confidence interval.",
        _QUALITY,
        report["rows"],
    )
    if baselines := [row for row in report["rows"] if f"{RECOMPUTED}kl" in row]:
        heading = (
            f"After our lossy hits the model computes the last {report['recomputed_tokens']} tokens itself. The "
            "baselines above are as published, and these have the same tokens recomputed."
        )
        yield _table(heading, _RECOMPUTED, baselines)
    if kinds := report["questions"]:
        heading = f"The answers to {kinds[0]['questions']:,} questions about passages in {kinds[0]['prompts']} prompts"
        yield _table(heading, _ANSWERS, [row | {"hits": kind["hits"]} for kind in kinds for row in kind["rows"]])
    if ours := [row for row in report["rows"] if row["ours"]]:
        heading = "Our codecs. Speeds are of raw KV on one core. On a link below the Gbit/s given, it beats raw bytes."
        yield _table(heading, _OURS, ours)
    if report["against_kvtc"]:
        yield _table(
            "Our bytes against KVTC's at equal KL, in its best form and with the same tokens recomputed",
            _AGAINST_KVTC,
            report["against_kvtc"],
        )
    if report["lengths"]:
        yield _breakdown("By length", "tokens", [(f"{x['tokens']:,}", x["prompts"], x) for x in report["lengths"]])
    if len(domains := report["domains"]) > 1:
        yield _breakdown("By domain", "domain", [(printable(x["name"]), x["documents"], x) for x in domains])
    if expected := report["expected_kv"]:
        low, median, high = expected["quartiles_of_share_left"]
        yield (
            f"The expected KV under the {expected['candidates']} likeliest next tokens leaves a median {median:.1%} of "
            f"the variance (quartiles {low:.1%} and {high:.1%}, mean {expected['mean_share_left']:.1%}; "
            f"{expected['positions']} positions).\nIt costs {expected['candidates']} forward passes a token, "
            "where recomputing the KV costs one."
        )
    names = defaultdict(list)
    for name, reason in report["skipped"].items():
        names[reason].append(name)
    if names:
        yield "\n".join(f"Skipped {', '.join(each)}: {printable(reason)}." for reason, each in names.items())


def _breakdown(heading: str, title: str, parts: Sequence[tuple[str, int, Figures]]) -> str:
    """Only the rows that promise a quality. The JSON has them all."""
    rows = [
        row | {"part": name, "count": str(count)}
        for name, count, part in parts
        for row in part["rows"]
        if row["quality"]
    ]
    return _table(heading, [(title, lambda row: row["part"]), ("prompts", lambda row: row["count"]), *_BREAKDOWN], rows)
