"""Runs OpenVINO GenAI or ONNX Runtime GenAI once, in the environment that holds them. `contenders.py` calls it."""

import argparse
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import onnxruntime_genai
    import openvino_genai


class Latency(NamedTuple):
    first_token_s: float
    later_token_s: float
    """The mean time for each token after the first."""


class OpenVino:
    def __init__(self, folder: Path, threads: int) -> None:
        self.folder = folder
        self.settings = {"INFERENCE_NUM_THREADS": threads}
        self.pipeline: openvino_genai.LLMPipeline | None = None

    def latency(self, prompt: np.ndarray, new_tokens: int) -> Latency:
        import openvino
        import openvino_genai

        self.pipeline = self.pipeline or openvino_genai.LLMPipeline(self.folder, "CPU", **self.settings)
        result = self.pipeline.generate(openvino.Tensor(prompt[None]), max_new_tokens=new_tokens, ignore_eos=True)
        metrics = result.perf_metrics
        return Latency(first_token_s=metrics.get_ttft().mean / 1e3, later_token_s=metrics.get_tpot().mean / 1e3)

    def logits(self, windows: np.ndarray) -> list[np.ndarray]:
        import openvino

        model = openvino.compile_model(self.folder / "openvino_model.xml", "CPU", self.settings)
        positions = np.arange(windows.shape[1])[None]
        inputs = {"attention_mask": np.ones_like(positions), "position_ids": positions, "beam_idx": np.int32([0])}
        logits = []
        for window in windows:
            outputs = model.create_infer_request().infer(inputs | {"input_ids": window[None]})
            logits.append(outputs["logits"][0])
        return logits


class OnnxRuntime:
    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime_genai

        self.library = onnxruntime_genai
        config = onnxruntime_genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = onnxruntime_genai.Model(config)

    def _generator(self, length: int) -> "onnxruntime_genai.Generator":
        parameters = self.library.GeneratorParams(self.model)
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
        return self.library.Generator(self.model, parameters)

    def latency(self, prompt: np.ndarray, new_tokens: int) -> Latency:
        generator = self._generator(len(prompt) + new_tokens)
        times = [time.perf_counter()]
        generator.append_tokens(prompt.astype(np.int32))
        for _ in range(new_tokens):
            generator.generate_next_token()
            times.append(time.perf_counter())
        return Latency(first_token_s=times[1] - times[0], later_token_s=(times[-1] - times[1]) / (new_tokens - 1))

    def logits(self, windows: np.ndarray) -> list[np.ndarray]:
        logits = []
        for window in windows:
            generator = self._generator(len(window) + 1)
            generator.append_tokens(window.astype(np.int32))
            logits.append(np.array(generator.get_output("logits")[0]))
        return logits


def main() -> None:
    peers = {"openvino": OpenVino, "onnxruntime": OnnxRuntime}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("folder", type=Path)
    parser.add_argument("threads", type=int)
    parser.add_argument("--time", nargs=2, type=int, metavar=("PROMPT_TOKENS", "NEW_TOKENS"))
    parser.add_argument("--logits", nargs=2, type=Path, metavar=("WINDOWS.npy", "LOGITS.npy"))
    arguments = parser.parse_args()
    peer = peers[arguments.peer](arguments.folder, arguments.threads)
    if arguments.logits:
        windows_path, logits_path = arguments.logits
        np.save(logits_path, peer.logits(np.load(windows_path)))
    if arguments.time:
        prompt_tokens, new_tokens = arguments.time
        warm_up, prompt = np.random.default_rng(0).integers(100, 30000, (2, prompt_tokens))  # No prefix to reuse.
        peer.latency(warm_up, 8)
        latency = peer.latency(prompt, new_tokens)
        print(json.dumps({"prefill": prompt_tokens / latency.first_token_s, "decode": 1 / latency.later_token_s}))


if __name__ == "__main__":
    main()
