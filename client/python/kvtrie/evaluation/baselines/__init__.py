"""Published codecs, as yardsticks. None is on the data path. docs/evaluation.md lists their departures."""

from kvtrie.evaluation.baselines.aquakv import AquaKv
from kvtrie.evaluation.baselines.base import Baseline, FittedBaseline
from kvtrie.evaluation.baselines.cachegen import CacheGen
from kvtrie.evaluation.baselines.commvq import CommVq
from kvtrie.evaluation.baselines.fp8 import Fp8
from kvtrie.evaluation.baselines.gear import Gear
from kvtrie.evaluation.baselines.kivi import Kivi
from kvtrie.evaluation.baselines.kvsharer import KvSharer
from kvtrie.evaluation.baselines.kvtc import Kvtc
from kvtrie.evaluation.baselines.turboquant import TurboQuant

__all__ = ["BASELINES", "Baseline", "FittedBaseline", "Fp8", "Kvtc", "TurboQuant"]

BASELINES: dict[str, type[Baseline]] = {
    baseline.name: baseline for baseline in (Fp8, TurboQuant, Kivi, Gear, KvSharer, CommVq, AquaKv, CacheGen, Kvtc)
}
