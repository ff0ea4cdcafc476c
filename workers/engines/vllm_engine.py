"""vLLM's `AsyncLLM` as an engine."""

import dataclasses
import uuid
from typing import Any, Literal

from vllm import AsyncEngineArgs, SamplingParams
from vllm.distributed.weight_transfer.base import (
    WeightTransferInitRequest,
    WeightTransferUpdateRequest,
)
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from foveate.errors import UserError
from foveate.records import Request, Sampling
from foveate.workers.engines import vllm_arguments
from foveate.workers.engines.continuing import ContinuingEngine, Piece
from foveate.workers.engines.vllm_inputs import engine_input


class VllmEngine(ContinuingEngine):
    _lora_request: Any = None

    async def start(self) -> None:
        vllm_arguments.prepare_environment(self.config, self.runtime)
        arguments = vllm_arguments.engine_arguments(
            self.config,
            self.runtime,
            self.pretrained,
            known={field.name for field in dataclasses.fields(AsyncEngineArgs)},
            enable_mm_embeds=self.pretrained.sees_images,
            **(self._update_arguments() if self.runtime.learning else {}),
        )
        try:
            self.llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
        except ValueError as error:
            raise UserError(
                f"vLLM refuses this model or its settings: {error}\n"
                "Change rollout.engine_args, or set rollout.engine=transformers."
            ) from None
        if not self.runtime.learning:
            await self.serve(0)

    async def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        await self.llm.collective_rpc("shutdown_weight_transfer_engine")  # of an earlier group
        await self.llm.collective_rpc("watch_weights")
        await self.llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info))

    async def start_weight_update(self) -> None:
        await self.stop_serving()
        await self.llm.start_weight_update()

    async def update_weights(self, update_info: dict[str, Any]) -> None:
        await self.llm.update_weights(WeightTransferUpdateRequest(update_info))

    async def finish_weight_update(self) -> None:
        await self.llm.finish_weight_update()

    async def adopt(self, version: int) -> list[int]:
        checksums = await self.llm.collective_rpc("settle_weights")
        await self.serve(version)
        return checksums

    async def pulse(self) -> None:
        if self.serving.is_set() or self.llm.errored:  # an update keeps it from answering
            await self.llm.is_paused()  # its own process answers this between two steps

    async def pause(self) -> None:
        await self.llm.pause_generation(mode="abort", clear_cache=True)

    async def resume(self, label: str) -> None:
        await self.llm.update_weight_version(label)
        await self.llm.resume_generation()

    async def sleep(self) -> None:
        await self.llm.sleep(level=1)  # level 2 would drop frozen weights, which no update holds

    async def wake(self, part: Literal["weights", "cache"]) -> None:
        await self.llm.wake_up(["weights" if part == "weights" else "kv_cache"])

    def close(self) -> None:
        self.llm.shutdown()

    async def complete(self, request: Request, sampling: Sampling) -> list[Piece]:
        parameters = SamplingParams(
            **self.sampling_arguments(request, sampling), output_kind=RequestOutputKind.FINAL_ONLY
        )
        prompt = await engine_input(self.llm, self.pretrained, request.prompt, self.fetch)
        results = self.llm.generate(
            prompt, parameters, uuid.uuid4().hex, lora_request=self._lora_request
        )
        (result,) = [result async for result in results]
        return list(map(_piece, sorted(result.outputs, key=lambda output: output.index)))

    def _update_arguments(self) -> dict[str, Any]:
        # Every weight arrives by broadcast, so one that vLLM misplaces shows at the first step.
        dummy = {"load_format": "dummy"}
        return vllm_arguments.update_arguments(self.runtime, self.pretrained) | dummy


def _piece(output: Any) -> Piece:
    ids = list(output.token_ids)
    return Piece(
        ids,
        [at[token].logprob for token, at in zip(ids, output.logprobs or [], strict=True)],
        [span.version for span in output.weight_versions for _ in range(span.start, span.end)],
        aborted=output.finish_reason == "abort",
    )
