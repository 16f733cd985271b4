"""The predictor of arXiv 2604.15356: a token's KV is expected to be the mean over what the model would say there."""

from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm
from transformers import DynamicCache

from kvtrie.evaluation.baselines.base import require_full_attention
from kvtrie.evaluation.rows import NotApplicableError
from kvtrie.offline.runner import Runner
from kvtrie.transformers.releases import with_cache

CANDIDATES = 16
POSITIONS = 16
PROMPTS = 6

# The true token, tried as one more candidate, must give its own KV up to rounding.
_ROUNDING_SHARE = 0.02


@torch.no_grad()
def measure_expected_kv(runner: Runner, prompts: Sequence[list[int]]) -> dict[str, Any]:
    """The share of the KV's variance that the prediction leaves, over sampled positions."""
    require_full_attention(runner)
    progress = tqdm(prompts[:PROMPTS], desc="Measuring the expected KV", unit="prompt")
    shares = torch.cat([_shares_left(runner, prompt) for prompt in progress]).cpu()
    return {
        "positions": len(shares),
        "candidates": CANDIDATES,
        "mean_share_left": float(shares.mean()),
        "quartiles_of_share_left": shares.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist(),
    }


def _shares_left(runner: Runner, prompt: list[int]) -> torch.Tensor:
    tokens = torch.tensor(prompt, device=runner.model.device)
    positions = torch.linspace(len(prompt) // 8, len(prompt) - 1, POSITIONS, device=tokens.device).long()
    try:
        logits = runner.model(input_ids=tokens[None], logits_to_keep=positions - 1).logits[0]
        likeliest = logits.float().to(tokens.device).topk(CANDIDATES)
        candidates = torch.cat([likeliest.indices, tokens[positions, None]], dim=1)
        kv = _kv_with_branches(runner, tokens, positions.repeat_interleave(CANDIDATES + 1), candidates.flatten())
    except (RuntimeError, TypeError, ValueError) as error:
        raise NotApplicableError(f"the model cannot try several next tokens in one pass: {error}") from None
    true, branches = kv[: len(prompt)], kv[len(prompt) :].float().unflatten(0, candidates.shape)
    positions, chances = positions.to(kv.device), likeliest.values.softmax(-1).to(kv.device)
    expected = (chances[:, :, None] * branches[:, :-1]).sum(1)

    # Each head's keys and values count equally, whatever their scale. A rotation leaves a squared error as it is.
    centred = runner.unrotated(true)[1:]
    centred -= centred.mean(0)
    variances = [plane.square().sum(-1).mean(-1, keepdim=True).clamp(min=1e-20) for plane in runner.planes(centred)]

    def share(errors: torch.Tensor) -> torch.Tensor:
        planes = zip(runner.planes(errors), variances, strict=True)
        return torch.cat([plane.square().sum(-1) / variance for plane, variance in planes]).mean(0)

    if share(branches[:, -1] - true[positions]).mean() > _ROUNDING_SHARE:
        raise NotApplicableError("the model does not follow a custom attention mask")
    return share(expected - true[positions])


def _kv_with_branches(
    runner: Runner, tokens: torch.Tensor, positions: torch.Tensor, branches: torch.Tensor
) -> torch.Tensor:
    """The KV of `tokens`, then of each branch token, which sees only itself and the tokens before its position."""
    places = torch.cat([torch.arange(len(tokens), device=tokens.device), positions])
    order = torch.arange(len(places), device=tokens.device)
    seen = (order < places[:, None]) | (order == order[:, None])
    dtype = runner.model.dtype
    mask = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    cache = DynamicCache(config=runner.model.config)
    runner.model.base_model(
        input_ids=torch.cat([tokens, branches])[None],
        position_ids=places[None],
        attention_mask=mask[None, None],
        **with_cache(cache),
    )
    return runner.rows_of(cache)
