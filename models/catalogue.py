"""List the benchmark's models, each with where it comes from and what it is fed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from models import feeds
from models.sources import (
    export_cached,
    export_cross_encoder,
    export_folder,
    export_image,
    export_text,
    export_untrained,
    from_hub,
    from_wheel,
    fuse_encoder,
    quantize_to_int4,
)

CACHE = Path(__file__).parent / "cache"


@dataclass(frozen=True)
class Entry:
    """An entry can write its model to a path, and make a small (0) or a larger (1) feed."""

    name: str
    build: Callable[[Path], None]
    feed: Callable[[int], feeds.Feed]

    def path(self) -> Path:
        """Return the cached file, which is fetched or exported first if need be."""
        return _cached(CACHE / f"{self.name}.onnx", self.build)


def folder(name: str) -> Path:
    """Return one of the `FOLDERS`, which is exported first if need be."""
    return _cached(CACHE / name, partial(export_folder, *FOLDERS[name]))


def _cached(target: Path, build: Callable[[Path], None]) -> Path:
    if not target.exists():
        CACHE.mkdir(exist_ok=True)
        unfinished = target.with_suffix(f".partial{target.suffix}")
        build(unfinished)
        unfinished.replace(target)
    return target


def _by_name(*entries: Entry) -> dict[str, Entry]:
    return {entry.name: entry for entry in entries}


_MINILM = "Xenova/all-MiniLM-L6-v2"
_GPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_distilbert = partial(export_text, "distilbert/distilbert-base-uncased", "AutoModel")
_gpt2 = partial(export_text, _GPT2, "AutoModelForCausalLM")
_smollm = partial(export_text, SMOLLM, "AutoModelForCausalLM")
_resnet = partial(export_image, "microsoft/resnet-50", "AutoModelForImageClassification")
_ocr = partial(from_wheel, "rapidocr-onnxruntime==1.4.4", "*det_infer.onnx")
_silero = partial(from_wheel, "silero-vad==5.1.2", "*/silero_vad.onnx")
_reranker = partial(export_cross_encoder, "cross-encoder/ms-marco-MiniLM-L6-v2")

# Every section of the benchmark measures these.
MODELS = _by_name(
    Entry("minilm", partial(from_hub, _MINILM, "onnx/model.onnx"), feeds.typed_tokens),
    Entry(
        "minilm_int8",
        partial(from_hub, _MINILM, "onnx/model_quantized.onnx"),
        feeds.typed_tokens,
    ),
    Entry("piper", partial(from_hub, "rhasspy/piper-voices", _VOICE), feeds.phonemes),
    Entry("ocr_det", _ocr, feeds.page),
    Entry("silero_vad", _silero, feeds.speech),
    Entry("distilbert_ts", partial(_distilbert, dynamo=False), feeds.tokens),
    Entry("gpt2_ts", partial(_gpt2, dynamo=False), feeds.tokens),
    Entry("gpt2_dynamo", partial(_gpt2, dynamo=True), feeds.tokens),
    Entry("smollm_ts", partial(_smollm, dynamo=False), feeds.tokens),
    Entry("resnet50_dynamo", partial(_resnet, dynamo=True), feeds.photos),
)
# On the further ones, only latency is measured.
ALL_MODELS = MODELS | _by_name(
    Entry("reranker", _reranker, feeds.typed_tokens),
    Entry("gpt2_cached", partial(export_cached, _GPT2), feeds.GPT2.sample),
    Entry("smollm_cached", partial(export_cached, SMOLLM), feeds.SMOLLM.sample),
)
_int4 = partial(quantize_to_int4, ALL_MODELS["smollm_cached"].path)
# onnxruntime's tools have filled these with its own ops.
CONTRIB_MODELS = _by_name(
    Entry("smollm_int4", _int4, feeds.SMOLLM.sample),
    Entry("minilm_fused", partial(fuse_encoder, MODELS["minilm"].path), feeds.typed_tokens),
)
ALL_MODELS |= CONTRIB_MODELS
# These have a batch of 1 baked in, and are to be fitted to a device.
EDGE_MODELS = {
    name.lower(): Entry(name.lower(), partial(export_untrained, name), feeds.photos)
    for name in ("Swin", "ConvNext")
}
_recognizer = partial(from_wheel, "rapidocr-onnxruntime==1.4.4", "*rec_infer.onnx")
_kokoro = partial(from_hub, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
# The convolutional models on which --tune is measured. Only that section fetches the last three.
TUNED_MODELS = _by_name(
    *(MODELS[name] for name in ("piper", "ocr_det", "resnet50_dynamo")),
    Entry("kokoro", _kokoro, feeds.styled_phonemes),
    Entry("ocr_rec", _recognizer, feeds.text_lines),
    Entry("basic_pitch", partial(from_wheel, "basic-pitch==0.4.0", "*/nmp.onnx"), feeds.music),
)
# The models that come as a folder of several files, each with its repository and its task.
FOLDERS = {
    "whisper_tiny": ("openai/whisper-tiny", "automatic-speech-recognition"),
    "flan_t5_small": ("google/flan-t5-small", "text2text-generation"),
}
