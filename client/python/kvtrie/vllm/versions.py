"""What the scheduler has heard of its workers' weights."""

import hashlib
import logging

from kvtrie.vllm.messages import Report, Weights


class Versions:
    def __init__(self, workers: int, model_name: str) -> None:
        self.weights, self._model_name = Weights(), model_name
        self._steps, self._versions = [0] * workers, [""] * workers
        self._wants_check = False
        self._checks_before_request = True
        self._checking_step = 0

    @property
    def heard(self) -> int:
        """The last step on which every worker has reported."""
        return min(self._steps)

    @property
    def is_in_doubt(self) -> bool:
        return self._wants_check or self.heard < self._checking_step

    def doubt(self) -> None:
        """The weights may have changed, or be about to: a pause resets the caches before an update."""
        self._wants_check = self._checks_before_request = True

    def may_admit(self) -> bool:
        self._wants_check |= self._checks_before_request
        self._checks_before_request = False
        return not self.is_in_doubt

    def orders_check(self, step: int) -> bool:
        is_due, self._wants_check = self._wants_check, False
        if is_due:
            self._checking_step = step
        return is_due

    def hear(self, report: Report) -> bool:
        """True if the KV that vLLM holds may be of other weights than it now has."""
        for worker, step in report.steps.items():
            self._steps[worker] = step
        for worker, version in report.versions.items():
            self._versions[worker] = version
        if report.versions:
            is_common = len(set(self._versions)) == 1
            version = self._versions[0] if is_common else hashlib.sha256(repr(self._versions).encode()).hexdigest()
            label = version and f"{self._model_name}@{report.trainer_version or version[:12]}"
            if label and version != self.weights.version:
                logging.getLogger("vllm.kvtrie").info("kvtrie keys the KV of the new weights as %r", label)
            self.weights = Weights(self.weights.updates + 1, version, label)
        return bool(report.versions)
