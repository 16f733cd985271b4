"""Says why an engine would not load all that it could of a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvtrie import _native
from kvtrie.prompts.servers import Hit, differences
from kvtrie.vllm.onlooker import trouble_of
from kvtrie.vllm.tracked import Found


@dataclass(frozen=True)
class Cause:
    tokens: int  # Those that are stored.
    cause: str
    fields: list[str]
    text: str


def cause_of(hit: Hit, all_hits: Sequence[Hit]) -> Cause:
    servers, tracked, found = hit.servers, hit.tracked, hit.found
    kv_layout, tokens = servers.description.kv_layout, tracked.request.num_tokens
    loadable = servers.loadable(tracked, found)
    stored = f"{found.tokens} of {tokens} tokens are stored, and a server can load {loadable}."

    def because(cause: str, text: str, fields: Sequence[str] = ()) -> Cause:
        return Cause(found.tokens, cause, list(fields), f"{stored} {text}")

    if not servers.description.settings.loads:
        return because("shadow", "These servers have the mode shadow, so they load nothing.")
    if not (tracked.params.loads and tracked.params.most_loaded):
        return because("request", "The request opts out, or has a field that leaves it out.")
    # As much as is stored of a prompt that has been served once.
    whole = kv_layout.longest(
        tokens - 1, tokens, kv_layout.boundary_tokens if kv_layout.states else _native.LINK_TOKENS
    )
    possible = servers.loadable(tracked, Found(whole))
    if 0 < possible <= loadable:
        return because("none", "That is a whole hit: a server always computes a prompt's last tokens.")
    if not possible and not trouble_of(found):
        return because("too_short", "The prompt is too short for a server to load any of it.")
    best = max(all_hits, key=lambda other: other.found.tokens)
    if best.found.tokens > found.tokens and not trouble_of(found) and (fields := differences([servers, best.servers])):
        here, there = servers.description.facts(), best.servers.description.facts()
        how = " and in ".join(f"{name} ({there[name]} there, {here[name]} here)" for name in fields)
        others = f"Other servers under this name ({', '.join(best.servers.roles)}) have {best.found.tokens}"
        return because("mismatch", f"{others}, but they differ in {how}.", fields)
    if kv_layout.paged and found.rows >= whole:
        return because("state", f"The rows of {found.rows} tokens are, but a hit also needs a state where it ends.")
    section, explanation = servers.onlooker.explain(tracked, whole)
    text = explanation.text.partition("tokens are stored. ")[2]
    if section.path != "rows":
        text = f"Of the section {section.path}, which counts rows of its own: {text}"
    return because(explanation.cause, text, explanation.fields)
