"""Fits a quality's taps, spreads and entropy tables to what the real encoder sees."""

from collections.abc import Iterator, Sequence

import torch

from kvtrie import _native
from kvtrie.calibration.draft import Draft, GroupDraft, Tuning
from kvtrie.calibration.runner import Sample

# The taps' ridge, in squared steps.
_TAP_RIDGE = 20

# A table starts from a Laplace distribution that counts for this many symbols.
_PRIOR_SYMBOLS = 100

# Below this share of a slot, a letter costs every other symbol more than its escapes would cost it.
_LEAST_SLOTS = 0.1


def untuned(step: float, groups: Sequence[GroupDraft]) -> Tuning:
    """Good enough to code with. Only the step and the taps affect quality; the rest affects size alone."""
    tap_rows = _native.MATCH_LENGTHS * _native.CONTEXTS
    return Tuning(
        step,
        [torch.zeros(tap_rows, len(group.deviation), dtype=torch.int8) for group in groups],
        [_spread_of(group.deviation / step) for group in groups],
        frequencies_of(torch.zeros(_native.TABLES, _native.LETTERS)),
    )


def fit_taps(draft: Draft, samples: Sequence[Sample]) -> None:
    """Least squares for each column and length of match. The contexts depend on the taps, so it pays to fit twice."""
    codec, contexts = draft.codec(), _native.CONTEXTS
    for quality, tuning in draft.tunings.items():
        for group, taps in enumerate(tuning.taps):
            # For each context, its products with the three contexts and with the coefficient.
            products = torch.zeros(_native.MATCH_LENGTHS, contexts, contexts + 1, taps.shape[1])
            for trace in _traces(draft, codec, quality, group, samples):
                known = torch.from_numpy(trace.contexts).view(-1, contexts, trace.columns)
                both = torch.cat([known, torch.from_numpy(trace.coefficients).view(-1, 1, trace.columns)], dim=1)
                lengths = torch.eye(_native.MATCH_LENGTHS)[torch.from_numpy(trace.match_length)].T
                for context in range(contexts):
                    products[:, context, :, : trace.columns] += torch.tensordot(
                        lengths, both * known[:, context, None], 1
                    )
            gram, cross = products.permute(0, 3, 1, 2).split(contexts, dim=-1)
            solved = torch.linalg.solve(gram + _TAP_RIDGE * torch.eye(contexts), cross)[..., 0]
            taps.copy_((solved.mT.flatten(0, 1) * 2**_native.TAP_BITS).round().clamp(-128, 127))


def fit_spreads(draft: Draft, samples: Sequence[Sample]) -> None:
    codec = draft.codec()
    for quality, tuning in draft.tunings.items():
        for group, spread in enumerate(tuning.spread):
            squares, counts = torch.zeros(2, len(spread))
            for trace in _traces(draft, codec, quality, group, samples):
                steps = torch.from_numpy(trace.sixteenths) / _native.STEP_SIXTEENTHS[0]
                squares[: trace.columns] += (_symbols(trace) * steps[:, None]).square().sum(0)
                counts[: trace.columns] += _sent(trace).sum(0)
            spread.copy_(_spread_of((squares / counts.clamp(min=1)).sqrt()))


def fit_tables(draft: Draft, samples: Sequence[Sample]) -> None:
    codec, cells = draft.codec(), _native.TABLES * _native.LETTERS
    for quality, tuning in draft.tunings.items():
        counts = torch.zeros(cells)
        for group, spread in enumerate(tuning.spread):
            for trace in _traces(draft, codec, quality, group, samples):
                tables = spread[: trace.columns].int() + torch.from_numpy(trace.table_offset)[:, None]
                symbols = _symbols(trace)
                letters = torch.where(
                    symbols.abs() < _native.ZERO_LETTER, symbols + _native.ZERO_LETTER, _native.ESCAPE_LETTER
                )
                counts += torch.bincount((tables * _native.LETTERS + letters)[_sent(trace)], minlength=cells)
                headers = torch.from_numpy(trace.header) + _native.ZERO_LETTER
                counts += torch.bincount(_native.HEADER_TABLE * _native.LETTERS + headers, minlength=cells)
        tuning.frequencies = frequencies_of(counts.view(_native.TABLES, _native.LETTERS))


def frequencies_of(counts: torch.Tensor) -> torch.Tensor:
    """Integer tables for counts of [table, letter]."""
    values = torch.arange(_native.LETTERS) - _native.ZERO_LETTER
    deviations = 2 ** ((torch.arange(_native.TABLES) - _native.UNIT_SPREAD - _native.USUAL_ENERGY) / 4)
    prior = (-(2**0.5) * values.abs() / deviations[:, None]).exp()
    prior[_native.HEADER_TABLE] = (values >= 0) & (values < len(_native.STEP_SIXTEENTHS) * _native.ENERGIES)
    weights = counts.double() + _PRIOR_SYMBOLS * prior / prior.sum(1, keepdim=True)
    return torch.stack([_apportion(row) for row in weights]).to(torch.int16)


def _apportion(weights: torch.Tensor) -> torch.Tensor:
    shares = weights / weights.sum() * _native.SLOTS
    listed = shares >= _LEAST_SLOTS
    listed[_native.ESCAPE_LETTER] = True
    shares[_native.ESCAPE_LETTER] += shares[~listed].sum()
    slots = shares.round().clamp(min=1) * listed
    while (spare := _native.SLOTS - int(slots.sum())) != 0:
        # Each slot is given where it saves the most bits, or taken where it loses the fewest.
        change = 1 if spare > 0 else -1
        allowed = listed & (slots + change > 0)
        slots[torch.where(allowed, shares * ((slots + change) / slots).log(), -torch.inf).argmax()] += change
    return slots


def _spread_of(deviation_in_steps: torch.Tensor) -> torch.Tensor:
    spread = 4 * deviation_in_steps.cpu().log2() + _native.UNIT_SPREAD
    return spread.round().clamp(0, _native.SPREADS - 1).to(torch.uint8)


def _traces(
    draft: Draft, codec: _native.LocalCodec, quality: str, group: int, samples: Sequence[Sample]
) -> Iterator[_native.Trace]:
    for sample in samples:
        yield from codec.trace(quality, group, sample.prefix, draft.runner.layers(sample.rows))


def _symbols(trace: _native.Trace) -> torch.Tensor:
    return torch.from_numpy(trace.symbols).view(-1, trace.columns)


def _sent(trace: _native.Trace) -> torch.Tensor:
    return torch.arange(trace.columns) < torch.from_numpy(trace.sent)[:, None]
