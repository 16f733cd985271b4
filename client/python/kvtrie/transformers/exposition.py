"""Puts the series of a store's several clients on one page."""

import re
from collections.abc import Mapping

_SAMPLE = re.compile(r"(\w+)(?:\{(.*)\})? (\S+)")


def merged(main: str, others: Mapping[str, str]) -> str:
    """The series of the others get the label `part`. Prometheus wants all lines of a metric together."""
    if not others:
        return main
    metrics: dict[str, dict[str, None]] = {}
    for part, page in {"": main, **others}.items():
        lines: dict[str, None] = {}
        for line in page.splitlines():
            if line.startswith("# "):
                lines = metrics.setdefault(line.split()[2], {})
            elif part and (sample := _SAMPLE.fullmatch(line)):
                name, labels, value = sample.groups()
                labels = ",".join(filter(None, [labels, f'part="{part}"']))
                lines[f"{name}{{{labels}}} {value}"] = None
                continue
            lines[line] = None
    return "".join(f"{line}\n" for lines in metrics.values() for line in lines)


def counters(meanings: Mapping[str, str], counts: Mapping[str, float]) -> str:
    """For those that Python keeps. They are named as the native client's are."""
    series = {f"kvtrie_client_{name}_total": (meaning, counts.get(name, 0)) for name, meaning in meanings.items()}
    return "".join(f"# HELP {x} {meaning}\n# TYPE {x} counter\n{x} {count}\n" for x, (meaning, count) in series.items())
