"""Reduces records to the report's figures, in the form that the JSON has."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kvtrie.evaluation import intervals
from kvtrie.evaluation.baselines import Kvtc, TurboQuant
from kvtrie.evaluation.frontier import share_at_equal_kl
from kvtrie.evaluation.rows import ORIGINAL, RECOMPUTED, Row
from kvtrie.evaluation.scoring import Record
from kvtrie.offline.promises import CAPS

Records = Mapping[Row, Sequence[Record]]
Figures = dict[str, Any]

_BITS_A_BF16_VALUE = 16


def summarise(records: Records) -> list[Figures]:
    return [_figures(row, records) for row in records]


def by_domain(records: Records, domains: Sequence[str]) -> list[Figures]:
    summaries = []
    for name in dict.fromkeys(domains):
        chosen = [index for index, domain in enumerate(domains) if domain == name]
        rows = summarise({row: [each[index] for index in chosen] for row, each in records.items()})
        summaries.append({"name": name, "documents": len(chosen), "rows": rows})
    return summaries


def by_kind_of_hit(records: Records, are_cut: Sequence[bool]) -> list[Figures]:
    """Of quizzes: all together, and then whole and cut hits apart."""
    summaries = []
    for name, kinds in (("all", (False, True)), ("whole", (False,)), ("cut", (True,))):
        if chosen := [index for index, is_cut in enumerate(are_cut) if is_cut in kinds]:
            own = {row: [each[index] for index in chosen] for row, each in records.items()}
            questions = int(sum(record["questions"] for record in own[ORIGINAL]))
            rows = [_answer_figures(row, own) for row in own]
            summaries.append({"hits": name, "prompts": len(chosen), "questions": questions, "rows": rows})
    return summaries


def against_kvtc(records: Records) -> list[Figures]:
    curves = defaultdict(list)
    for row in Kvtc.rows:
        if row in records:
            curves[row.curve].append(records[row])
    comparisons = []
    for row in records:
        if curves and row.ours and row.settings.codec == "predictive":
            form, share = share_at_equal_kl(records[row], curves) or (None, None)
            comparisons.append({"name": row.name, "form": form, "share_of_bytes": share})
    return comparisons


def _columns(records: Sequence[Record]) -> dict[str, list[float]]:
    return {name: [record[name] for record in records] for name in records[0]}


def _held(columns: dict[str, list[float]], *names: str) -> list[str]:
    return [way + name for way in ("", RECOMPUTED) for name in names if way + name in columns]


def _size(row: Row, own: dict[str, list[float]]) -> Figures:
    size = {"bytes": intervals.mean(own["bytes"]), "ratio": intervals.ratio(own["raw_bytes"], own["bytes"])}
    return {"name": row.name, "curve": row.curve, "ours": row.ours, "quality": row.quality, **size}


def _over_turboquant(row: Row, records: Records, *names: str) -> Figures:
    """Against TurboQuant as published, prompt by prompt."""
    yardstick = next((other for other in TurboQuant.rows if other.quality == row.quality), None)
    if not row.ours or yardstick is None or yardstick not in records:
        return {}
    own, theirs = _columns(records[row]), _columns(records[yardstick])
    return {f"{name}_over_turboquant": intervals.ratio(own[name], theirs[name]) for name in names if name in own}


def _answer_figures(row: Row, records: Records) -> Figures:
    own, original = _columns(records[row]), _columns(records[ORIGINAL])
    questions = own["questions"]
    figures = _size(row, own) | _over_turboquant(row, records, "answer_kl")
    figures |= {name: intervals.ratio(own[name], questions) for name in _held(own, "answer_kl", "answer_loss")}
    figures |= {name: int(sum(own[name])) for name in _held(own, "lost")}
    for name in _held(own, "right"):
        changes = [now - before for now, before in zip(own[name], original["right"], strict=True)]
        figures[name] = intervals.ratio(own[name], questions, highest=1)
        figures[f"{name}_less_original"] = intervals.ratio(changes, questions, lowest=-1, highest=1)
    return figures


def _figures(row: Row, records: Records) -> Figures:
    own, original = _columns(records[row]), _columns(records[ORIGINAL])
    added_loss = [loss - before for loss, before in zip(own["loss"], original["loss"], strict=True)]
    bf16_bytes = own.get("bf16_bytes", own["raw_bytes"])
    figures = _size(row, own) | {
        "bits_a_value": intervals.ratio([_BITS_A_BF16_VALUE * size for size in own["bytes"]], bf16_bytes),
        "perplexity": intervals.exponential(intervals.mean(own["loss"])),
        "perplexity_over_original": intervals.exponential(intervals.mean(added_loss, lowest=-math.inf)),
    }
    figures |= {name: intervals.mean(own[name]) for name in _held(own, "kl", "cut_kl", "bf16_kl", "recall_loss")}
    figures |= {name: intervals.mean(own[name], highest=1) for name in _held(own, "top1", "recall")}
    figures |= _over_turboquant(row, records, "kl", "cut_kl", "recall_loss")
    if row.quality == "exact":
        figures["bit_exact"] = all(own["identical"])
    if row.quality in CAPS:
        figures["cap"] = cap = CAPS[row.quality]
        figures["over_cap"] = [name for name in ("kl", "cut_kl") if name in figures and figures[name]["value"] > cap]
    if "frames" in own:
        figures |= _speeds(own)
        figures |= {name: int(sum(own[name])) for name in ("frames", "refined_frames", "fallback_frames")}
    return figures


def _speeds(own: dict[str, list[float]]) -> Figures:
    """A codec beats raw bytes on a link that takes longer to carry the bytes saved than the codec takes to run."""
    gigabytes = [size / 1e9 for size in own["raw_bytes"]]
    saved_gigabits = [8 * (raw - sent) / 1e9 for raw, sent in zip(own["raw_bytes"], own["bytes"], strict=True)]
    both = [sum(pair) for pair in zip(own["encode_seconds"], own["decode_seconds"], strict=True)]
    return {
        "encode_gb_s": intervals.ratio(gigabytes, own["encode_seconds"]),
        "decode_gb_s": intervals.ratio(gigabytes, own["decode_seconds"]),
        "hand_off_break_even_gbit_s": intervals.ratio(saved_gigabits, both, lowest=-math.inf),
        "read_break_even_gbit_s": intervals.ratio(saved_gigabits, own["decode_seconds"], lowest=-math.inf),
    }
