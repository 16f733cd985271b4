"""Fits and runs a profile at Llama-3.1-8B's geometry on synthetic KV, and estimates larger calibrations."""

import argparse
import resource

import brevity
import torch
from transformers import DeepseekV3Config, LlamaConfig, Qwen3MoeConfig

from kvtrie import _native
from kvtrie.calibration import tuning
from kvtrie.calibration.draft import Draft, columns_by_level
from kvtrie.calibration.estimate import estimate, statistics_bytes
from kvtrie.calibration.fitting import Evidence, fit
from kvtrie.calibration.grouping import group_layers
from kvtrie.calibration.metric import Metric
from kvtrie.calibration.moments import Moments
from kvtrie.calibration.sensitivity import Probe
from kvtrie.offline.cost import ModelSize
from kvtrie.offline.loading import Placement
from kvtrie.offline.promises import PROMISES
from kvtrie.offline.windows import WindowShape
from kvtrie.offline.work import Work
from kvtrie.transformers.layout import Layer, Layout, Rope, split_rows

SHAPE = WindowShape(1024, 128)
DEFAULT_WINDOWS = 300_000 // SHAPE.tokens
UNIT_LEVEL = _native.QUARTER_TICKS.index(_native.TICKS_PER_STEP // 4)


def llama(hidden, intermediate, layers, heads):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    return LlamaConfig(vocab_size=128256, num_attention_heads=heads, num_key_value_heads=8, **sizes)


LLAMA_8B = llama(brevity.size(4096, 256), 14336, 32, 32)
LARGER = {
    "Llama-3.1-8B": LLAMA_8B,
    "Llama-3.1-70B": llama(8192, 28672, 80, 64),
    "Qwen3-235B-A22B": Qwen3MoeConfig(
        hidden_size=4096, moe_intermediate_size=1536, num_hidden_layers=94, num_attention_heads=64, head_dim=128
    ),
    "DeepSeek-V3": DeepseekV3Config(),
}


class SyntheticModel:
    """A row is a part that its token decides, plus noise whose spectrum falls as a power in a dense basis."""

    def __init__(self, groups, config):
        self.groups, self.config = groups, config
        self._table, self._mixing = torch.randn(config.vocab_size, 64), torch.randn(64, config.hidden_size) / 8
        self._signs = torch.randn(groups[-1].columns.stop).sign()
        self._of_token = torch.randn(64, len(self._signs)) / 40

    def embed(self, tokens):
        return self._table[tokens] @ self._mixing

    def window(self):
        tokens = torch.randint(self.config.vocab_size, (SHAPE.prefix,))
        spectra = [torch.randn(SHAPE.prefix, x.width // 2 + 1, dtype=torch.cfloat) for x in self.groups]
        noise = [torch.fft.irfft(x * 20 / torch.arange(4, x.shape[1] + 4) ** 0.9, norm="ortho") for x in spectra]
        return tokens.tolist(), torch.cat(noise, dim=1) * self._signs + self._table[tokens] @ self._of_token


def fitted(layers, size, windows):
    groups = group_layers(layers)
    model, moments = SyntheticModel(groups, LLAMA_8B), Moments(groups, LLAMA_8B.hidden_size, torch.arange(64))
    for _ in range(windows):
        tokens, rows = model.window()
        moments.add(torch.tensor(tokens), model.embed(torch.tensor(tokens)), rows)
    metric = Metric([torch.eye(128).expand(8, 128, 128)] * 2 * len(layers))
    probes = [Probe(window, torch.full((SHAPE.prefix, 16 * len(layers)), 128 / SHAPE.prefix)) for window in range(2)]
    probed, held_out = ((model.window() for _ in range(2)) for _ in range(2))
    evidence = Evidence(layers, moments, metric, probes, model.embed, size.vocabulary, probed, held_out, True)
    with Work("large-model", torch.seed()) as work:
        return model, fit(evidence, work)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, required=True, help="of a row's columns that the real model sends")
    parser.add_argument("--layers", type=int, default=32, choices=(1, 8, 16, 32), help="fit this many, and scale up")
    parser.add_argument("--windows", type=int, default=12)
    arguments = parser.parse_args()

    for name, config in LARGER.items():
        gpus = Placement(torch.device("cuda"), spread=True)
        size = ModelSize.of(config)
        print(name, estimate(size, config.hidden_size, SHAPE, DEFAULT_WINDOWS, gpus, rate=600e12, cores=32))

    size = ModelSize.of(LLAMA_8B)
    layers = (Layer(8, 128, 128, Rope(tuple(500000 ** (-pair / 64) for pair in range(64)))),) * arguments.layers
    model, tensors = fitted(layers, size, arguments.windows)
    draft = Draft(Layout(torch.bfloat16, layers, ()).geometry(), {"checkpoint": "synthetic"}, tensors)
    width, scale = sum(layer.width for layer in layers), size.layers / len(layers)
    step = float(torch.cat(draft.deviations).max())
    while sum(columns_by_level(x, step)[UNIT_LEVEL] for x in draft.deviations) < arguments.share * width:
        step *= 0.99
    draft.tunings = {quality: tuning.untuned(step, draft.deviations) for quality in PROMISES}

    tokens, plain = model.window()
    for layer, (keys, _) in zip(layers, split_rows(layers, plain), strict=True):
        keys.copy_(layer.rope.turn(keys, torch.arange(len(tokens))))
    rows, decoded, codec = plain.bfloat16(), torch.empty_like(plain, dtype=torch.bfloat16), draft.codec()
    trip = codec.round_trip("high", "predictive", tokens, split_rows(layers, rows), split_rows(layers, decoded))
    assert trip.fallback_frames == 0
    tally = codec.tally("high", tokens, split_rows(layers, rows))
    share = sum(group.sent.sum() for group in tally.groups) / rows.numel()
    features = tensors["token_features"].nbytes
    profile = (len(draft.serialise()) - features) * scale + features
    products = tally.multiplications * scale / len(tokens)
    statistics = statistics_bytes(size, LLAMA_8B.hidden_size, SHAPE, DEFAULT_WINDOWS)
    print(f"{len(layers)} of {size.layers} layers, {share:.1%} of the columns sent")
    print(f"relative error {float((decoded.float() - plain).norm() / plain.norm()):.3f}")
    print(f"profile {profile / 2**20:.0f} MiB, {profile / (2 * size.parameters):.2%} of the weights in bfloat16")
    print(
        f"decoding {products / 1e6:.0f} M multiplications a token, {products / size.active_parameters:.2%} of prefill's"
    )
    print(f"statistics and samples of a default calibration {statistics / 2**30:.1f} GiB")
    print(f"peak of this process, without the samples {resource.getrusage(0).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main()
