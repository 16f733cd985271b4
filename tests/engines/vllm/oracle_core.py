"""Drives vLLM's engine core as its own loop does."""

import time

from oracle import OracleEngine
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request, RequestStatus


class OracleCore(OracleEngine):
    """A subclass sets `core`, `counts` and `_runs`."""

    @property
    def is_busy(self):
        return self.core.scheduler.has_requests() or bool(self.core.batch_queue)

    @property
    def blocks_in_use(self):
        pool = self.core.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def submit(self, run):
        name = str(len(self._runs))
        self._runs[name] = run
        request = Request(
            name,
            list(run.prompt),
            SamplingParams(max_tokens=run.new_tokens, ignore_eos=True, extra_args=run.extra_args),
            None,
            mm_features=[
                MultiModalFeatureSpec(None, "image", image, PlaceholderRange(first, length))
                for first, length, image in run.images
            ],
            lora_request=run.lora and LoRARequest(*run.lora),
            cache_salt=run.salt,
            block_hasher=self.core.request_block_hasher,
        )
        self.core.scheduler.add_request(request)
        return run

    def abort(self, run):
        names = [name for name, known in self._runs.items() if known is run]
        self.core.scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED)

    def step(self):
        replies, has_computed = self.core.step_fn()
        self.core.post_step(has_computed)
        for reply in (replies or {}).values():
            for output in reply.outputs:
                run = self._runs[output.request_id]
                run.has_finished, run.reply = output.finished, output.kv_transfer_params
                run.generated += output.new_token_ids
                assert run.prompt + run.generated == run.tokens[: len(run.prompt) + len(run.generated)]
                assert not output.finished or output.finish_reason.name in ("LENGTH", "ABORT")
            if reply.scheduler_stats and (stats := reply.scheduler_stats.kv_connector_stats):
                self.counts.update(stats.get("KVTrieConnector", stats))
        if not has_computed:
            time.sleep(0.001)
