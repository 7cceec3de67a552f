"""Decode with flan-t5-small while every float16 tensor is really rounded, as on a GPU.

onnxruntime's CPU provider computes most float16 nodes in float32 and drops the Casts between
them, so it hides both overflow and rounding. T5 is known to overflow in float16.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

import onnxopt
from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from models import catalogue
from onnxopt.ir import Array
from onnxopt.ir.importer import graph_protos

_STEPS = 24
_PROMPTS = [
    "Translate to German: The train leaves at nine, and we still have to pack our bags.",
    "Translate to French: My neighbour grows tomatoes on her balcony, but the birds eat most.",
    "Why is the sky blue?",
    "Summarize: The council met on Tuesday to discuss the new bridge. After three hours of "
    "debate, it put off the vote until spring, because the engineers had not finished their "
    "report on the river bed and the cost had already risen by 40%.",
    "Answer step by step. A baker has 23 loaves, sells 17 and bakes 12 more. How many are left?",
    "Is this review positive or negative? The soup was cold, and nobody said sorry!!!",
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Fix the grammar: she dont has no time for them 3 e-mails (sent 04/11/2019) ...",
]
_ENCODER, _MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
_SPLIT = ("decoder_model.onnx", "decoder_with_past_model.onnx")


def rounding_every_tensor(model: ModelProto) -> ModelProto:
    """Return a copy in which each float16 result passes through a sequence of float16 tensors.

    No provider can widen that, so the result is rounded. Sums inside a node stay in float32.
    """
    typed = onnx.shape_inference.infer_shapes(model)
    first = numpy_helper.from_array(np.array(0, np.int64), "rounding/first")
    typed.graph.initializer.append(first)
    _round_results(typed.graph, first.name)
    return typed


def _round_results(graph: GraphProto, first: str) -> None:
    infos = (*graph.value_info, *graph.output)
    dtypes = {info.name: info.type.tensor_type.elem_type for info in infos}
    nodes = []
    for node in graph.node:
        for body in (body for attribute in node.attribute for body in graph_protos(attribute)):
            _round_results(body, first)
        nodes.append(node)
        for position, name in enumerate(node.output):
            if name and dtypes[name] == TensorProto.FLOAT16:  # an unknown type must not slip by
                node.output[position] = raw = f"{name}/unrounded"
                nodes.append(helper.make_node("SequenceConstruct", [raw], [f"{name}/held"]))
                nodes.append(helper.make_node("SequenceAt", [f"{name}/held", first], [name]))
    del graph.node[:]
    graph.node.extend(nodes)


class TrueFloat16:
    """This runs a model as it is written, with every float16 tensor rounded."""

    def __init__(self, model: ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(
            rounding_every_tensor(model).SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self.dtypes = {
            info.name: helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            for info in model.graph.input
        }

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Return the outputs by name. Spare inputs are ignored, and none is converted."""
        names = [port.name for port in self._session.get_outputs()]
        found = self._session.run(names, {name: feed[name] for name in self.dtypes})
        return dict(zip(names, found, strict=True))


def _prompts(folder: Path) -> dict[str, Array]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(_PROMPTS)
    mask = np.array([row.attention_mask for row in rows], np.int64)
    return {"input_ids": np.array([row.ids for row in rows], np.int64), "attention_mask": mask}


def _decode(
    folder: Path, decoders: tuple[str, ...], prompts: dict[str, Array], lead: Array | None = None
) -> tuple[Array, int]:
    """Return the logits of each greedy step, and the count of non-finite numbers in all outputs.

    With the logits of a `lead`, it goes on from the lead's tokens, so that all steps compare.
    """
    encoder, *steppers = (TrueFloat16(onnx.load(folder / name)) for name in (_ENCODER, *decoders))
    states, batch = encoder.run(prompts)["last_hidden_state"], len(_PROMPTS)
    pasts = steppers[-1].dtypes.items()
    feed = {n: np.zeros((batch, 6, 0, 64), dtype) for n, dtype in pasts if n.startswith("past")}
    feed |= {"encoder_hidden_states": states, "encoder_attention_mask": prompts["attention_mask"]}
    tokens, logits, bad = np.zeros(batch, np.int64), [], np.count_nonzero(~np.isfinite(states))
    for step in range(_STEPS):
        feed |= {"input_ids": tokens[:, None], "use_cache_branch": np.array([step > 0])}
        outputs = steppers[-1 if step else 0].run(feed)
        bad += sum(np.count_nonzero(~np.isfinite(x)) for x in outputs.values())
        logits.append(outputs.pop("logits")[:, -1].astype(np.float32))
        tokens = (logits[-1] if lead is None else lead[step]).argmax(-1)
        # A merged decoder returns the encoder's cache only once, and empty tensors later.
        feed |= {n.replace("present", "past_key_values"): x for n, x in outputs.items() if x.size}
    return np.stack(logits), int(bad)


def _figures(expected: Array, found: Array, non_finite: int) -> dict[str, float]:
    # Logits share a large offset, which would flatter the cosine.
    a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in (expected, found))
    a, b = (x - x.mean(-1, keepdims=True) for x in (a, b))
    norms = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return {
        "non-finite": non_finite,
        "1 - worst cosine": 1 - ((a * b).sum(-1) / np.maximum(norms, 1e-30)).min(),
        "other tokens": np.count_nonzero(expected.argmax(-1) != found.argmax(-1)),
    }


def _converted(source: Path, folder: Path) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Write each conversion into `folder`, and yield its name with each way to decode."""
    for flag in ("float16", "float16_io"):
        # The ranges come from generated inputs alone, and the sentences are the check.
        onnxopt.optimize(source, folder, verify=False, float16=True, float16_io=flag != "float16")
        name = f"--{flag.replace('_', '-')}"
        yield from ((f"{name}, merged", (_MERGED,)), (f"{name}, split", _SPLIT))


def _convert_everything(source: Path, folder: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    for name in (_ENCODER, *_SPLIT):
        half = convert_float_to_float16(onnx.load(source / name), op_block_list=[])
        onnx.save(half, folder / name)


def bench(board: Scoreboard) -> None:
    source = catalogue.folder("flan_t5_small")
    prompts, unit = _prompts(source), f"{len(_PROMPTS)} sentences of {_STEPS} tokens"
    expected, _ = _decode(source, _SPLIT, prompts)

    def measure(name: str, folder: Path, decoders: tuple[str, ...]) -> dict[str, float]:
        figures = _figures(expected, *_decode(folder, decoders, prompts, expected))
        board.note(name, f"flan-t5-small in true float16, {unit}", figures)
        return figures

    with tools.scratch() as folder:
        _convert_everything(source, folder)
        is_seen = measure("with every node converted", folder, _SPLIT)["1 - worst cosine"] > 0.01
        board.at_most("flan-t5-small, every node in float16: the harm goes unseen", not is_seen, 0)
    with tools.scratch() as folder:
        for name, decoders in _converted(source, folder):
            figures, lead = measure(name, folder, decoders), f"flan-t5-small, {name}"
            board.at_most(f"{lead}: non-finite numbers", figures["non-finite"], 0)
            board.at_most(f"{lead}: 1 - cosine, in 1/1000", 1000 * figures["1 - worst cosine"], 1)
            board.at_most(
                f"{lead}: other tokens, in %",
                100 * figures["other tokens"] / expected[..., 0].size,
                1,
            )
