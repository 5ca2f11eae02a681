"""The measurements. Each is a part, which is saved as soon as it is done."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers import peer_environment
from rehit.engine import Engine
from rehit.engine.options import DEFAULT_MODEL as MODEL
from rehit.kv.compression.base import Layer, Prompt, Selection, Uniform
from rehit.kv.compression.compressor import Compressor
from rehit.kv.compression.decoder import Decoder, load_model
from rehit.kv.compression.history import History, SequenceState, held_bytes
from rehit.kv.compression.recording import Recording
from rehit.kv.evaluation import runner, tasks
from rehit.kv.evaluation.quality import PassageResult, evaluate_passage
from rehit.kv.factory import assemble
from rehit.kv.fitting import calibration, corpus, finetuning
from rehit.kv.methods.aqua import Aqua
from rehit.kv.methods.integer import Integer
from rehit.kv.methods.snapkv import SnapKV

DTYPE = "float32"  # Without AVX-512, torch is 7 times slower in bfloat16, and 35 times in training.
TOKENS, KEEP, TIGHT = 1000, 0.3, 0.1
NUM_PROSE, NUM_CODE, NUM_ANCHOR_FILES, NUM_PEER = 6, 4, 12, 2
CALIBRATION_TOKENS, TRAINING_STEPS, TRAINING_TOKENS = 8192, 64, 512
SHARED_WITH_KVPRESS = ("streaming", "h2o", "snapkv", "merge", "kvzip")
SEEN_BY_PEER = (1, 4)  # Each of these questions costs the peer a prefill.
BUDGETS = [
    *[(method, KEEP) for method in ("streaming", "h2o", "merge", "stopwords", "anchor")],
    *[(method, keep) for method in ("snapkv", "xkv", "squeeze", "kvzip") for keep in (KEEP, TIGHT)],
    *[(method, None) for method in ("int8", "int4", "aqua")],
    ("kvzip+int4", KEEP),
    ("kvzip+int4", 0.25),
]
ENGINE_PROMPT, ENGINE_POOL = 2000, "90MB"
ENGINE_LOADS = {600: 4, 64: 2}  # tokens in an answer: requests


@dataclass(frozen=True)
class RandomScores(SnapKV):
    """A control: the sinks, the latest tokens, and any others."""

    def score(self, prompt: Prompt, layer: Layer) -> torch.Tensor:
        return torch.rand(layer.keys.shape[:2], generator=torch.Generator().manual_seed(layer.index))


@contextmanager
def open_study() -> Iterator["Study"]:
    with ExitStack() as stack:
        folder = Path(
            os.environ.get("COMPRESSION_PARTS") or stack.enter_context(tempfile.TemporaryDirectory())
        )
        folder.mkdir(parents=True, exist_ok=True)
        yield Study(folder, stack)


def key_of(method: str, keep: float | None) -> str:
    return method if keep is None else f"{method} {keep}"


class Study:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack

    def prose(self) -> list[dict[str, PassageResult]]:
        return self._outcomes(
            "prose", NUM_PROSE, lambda i: evaluate_passage(self._prose[i], self._compressors)
        )

    def code(self) -> list[dict[str, PassageResult]]:
        return self._outcomes("code", NUM_CODE, lambda i: evaluate_passage(self._code[i], self._compressors))

    def controls(self) -> list[dict[str, PassageResult]]:
        return self._outcomes("controls", NUM_PROSE, self._try_controls)

    def anchors(self) -> list[dict[str, float]]:
        return [self._part(f"anchors-{i}", self._try_anchors, i) for i in range(NUM_ANCHOR_FILES)]

    def peer_quality(self) -> list[dict[str, PassageResult]]:
        def ask(index: int) -> dict[str, PassageResult]:
            found = self._ask_peer("quality", **asdict(self._prose[index]), seen=SEEN_BY_PEER)
            return {method: PassageResult(**outcome) for method, outcome in found.items()}

        return self._outcomes("kvpress", NUM_PEER, ask)

    def speeds(self) -> dict[str, Any]:
        return self._part("speeds", self._time_trials)

    def peer_speeds(self) -> dict[str, Any]:
        return self._part("kvpress-speeds", self._time_beside_peer)

    def peer_versions(self) -> dict[str, str]:
        return self._part("kvpress-versions", self._ask_peer, "versions")

    def engine(self) -> dict[str, dict[str, float]]:
        return self._part("engine", self._time_engine)

    def _part(self, name: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        path = self._folder / f"{name}.json"
        if not path.exists():
            print(f"Measuring {name}", flush=True)
            path.write_text(json.dumps(measure(*arguments), default=asdict))
        return json.loads(path.read_text())

    def _outcomes(
        self, name: str, count: int, measure: Callable[[int], Any]
    ) -> list[dict[str, PassageResult]]:
        parts = [self._part(f"{name}-{index}", measure, index) for index in range(count)]
        return [{key: PassageResult(**outcome) for key, outcome in part.items()} for part in parts]

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(load_model(MODEL, DTYPE))

    @cached_property
    def _prose(self) -> list[tasks.Passage]:
        return tasks.prose_passages(self._decoder, corpus.python_prose(held_out=True), TOKENS, NUM_PROSE)

    @cached_property
    def _code(self) -> list[tasks.Passage]:
        return tasks.code_passages(self._decoder, corpus.python_code(held_out=True), TOKENS, NUM_ANCHOR_FILES)

    @cached_property
    def _trials(self) -> dict[str, runner.Trial]:
        decoder, path = self._decoder, self._folder / "aqua.safetensors"
        if not path.exists():
            samples = calibration.calibration_samples(decoder, CALIBRATION_TOKENS)
            calibration.save_predictors(path, decoder, calibration.calibrate(decoder, samples))
        return {key_of(each.method, each.keep): each for each in runner.make_trials(decoder, BUDGETS, path)}

    @property
    def _compressors(self) -> dict[str, Compressor]:
        return {key: trial.compressor for key, trial in self._trials.items()}

    @cached_property
    def _without_prediction(self) -> Aqua:
        decoder = self._decoder
        means = calibration.calibrate(
            decoder, calibration.calibration_samples(decoder, 1024), across_layers=False
        )
        return Aqua(means, decoder.head_size, decoder.rotate)

    def _try_controls(self, index: int) -> dict[str, PassageResult]:
        decoder, prose = self._decoder, self.prose()[index]
        stop_share = prose[key_of("stopwords", KEEP)].bytes_per_token / prose["full"].bytes_per_token
        controls = {
            "int2": Compressor(decoder, None, Integer(2)),
            "no prediction": Compressor(decoder, None, self._without_prediction),
            "random": Compressor(decoder, Selection(RandomScores(), Uniform(), None, KEEP)),
            "random, as stopwords": Compressor(
                decoder, Selection(RandomScores(), Uniform(), None, stop_share)
            ),
        }
        return evaluate_passage(replace(self._prose[index], facts=()), controls)

    @cached_property
    def _anchored(self) -> Compressor:
        decoder, path = self._decoder, self._folder / "anchors.safetensors"
        if not path.exists():
            samples = finetuning.training_samples(decoder, TRAINING_TOKENS, TRAINING_STEPS)
            adapter = finetuning.new_adapter(decoder, samples, rank=32, window=64)
            for step, loss in enumerate(finetuning.train(decoder, adapter, samples, TRAINING_STEPS, 1e-3), 1):
                print(f"Training step {step}: KL {loss:.3f}", flush=True)
            finetuning.save_adapter(path, decoder, adapter)
        return assemble(decoder, "anchor", adapter=path)

    def _try_anchors(self, index: int) -> dict[str, float]:
        """The loss on one file of the anchors, of StreamingLLM with as many bytes, and of the full cache."""
        decoder, passage, anchored = self._decoder, self._code[index], self._anchored
        recording, full = Recording.of(decoder, passage.context), Compressor(decoder)
        history = History("", [SequenceState()])
        with torch.no_grad():
            anchored.feed(history, passage.context)
        share = held_bytes([history]) / held_bytes([recording.compressed(full)])
        streaming = assemble(decoder, "streaming", share)

        def loss(compressor: Compressor, history: History) -> float:
            predicted = compressor.predict(history, passage.continuation)
            return float(torch.nn.functional.nll_loss(predicted, torch.tensor(passage.continuation[1:])))

        return {
            "share": share,
            "anchors": loss(anchored, history),
            "streaming": loss(streaming, recording.compressed(streaming)),
            "full": loss(full, recording.compressed(full)),
        }

    def _time_trials(self) -> dict[str, Any]:
        context = self._prose[0].context
        runner.time_trial(self._trials["full"], context)  # to warm up
        return {
            key: {"speed": runner.time_trial(trial, context), "shared_bytes": trial.compressor.nbytes}
            for key, trial in self._trials.items()
        }

    def _time_beside_peer(self) -> dict[str, Any]:
        context = self._prose[0].context
        runs: dict[str, Any] = {method: {"rehit": [], "kvpress": []} for method in SHARED_WITH_KVPRESS}
        for _ in range(2):
            for method, sides in runs.items():
                sides["kvpress"].append(self._ask_peer("speed", method=method, context=context))
                sides["rehit"].append(runner.time_trial(self._trials[key_of(method, KEEP)], context))
        return runs

    @cached_property
    def _peer(self) -> subprocess.Popen[str]:
        python = peer_environment("kvpress", "torch==2.13.0", "kvpress") / "python"
        command = [python, Path(__file__).with_name("kvpress_side.py"), MODEL, DTYPE, str(KEEP)]
        return self._stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

    def _ask_peer(self, name: str, **arguments: Any) -> Any:
        print(json.dumps([name, arguments]), file=self._peer.stdin, flush=True)
        if not (answer := self._peer.stdout.readline()):
            raise RuntimeError("kvpress's side has ended; its error is above")
        return json.loads(answer)

    def _time_engine(self) -> dict[str, dict[str, float]]:
        """Generated tokens a second, prefill included, by length of answer. No two prompts share a prefix."""
        text = corpus.python_prose(held_out=False)
        prompts = corpus.take_samples(self._decoder, text, ENGINE_PROMPT, sum(ENGINE_LOADS.values()))
        rates: dict[str, dict[str, float]] = {str(length): {} for length in ENGINE_LOADS}
        for side, options in {"whole": {}, "pruned": {"prune": "snapkv", "keep": TIGHT}}.items():
            with Engine(MODEL, pool_size=ENGINE_POOL, **options) as engine:
                engine.generate(list(range(100, 300)), max_tokens=2)
                unused = iter(prompts)
                for length, count in ENGINE_LOADS.items():
                    started = time.perf_counter()
                    outputs = engine.generate_batch(
                        [next(unused) for _ in range(count)], length, ignore_eos=True
                    )
                    seconds = time.perf_counter() - started
                    rates[str(length)][side] = sum(len(output.token_ids) for output in outputs) / seconds
        return rates
