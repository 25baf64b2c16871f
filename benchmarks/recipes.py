"""Builds a bundled GPU recipe from random weights, and prints each step's speed and peak memory.

Usage: python benchmarks/recipes.py RECIPE DATA_FOLDER [--images N] [--like-t4]

It needs no network. The data folder is laid out like ROCOv2, and N of its training images are
used. The models have their published shapes, and each trains for two epochs, of which the first
warms up. A random language model does not learn to end a caption, so it writes `max_tokens` tokens.
"""

# ruff: noqa: E402

import argparse
import csv
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HUB = tempfile.TemporaryDirectory()
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": HUB.name}  # The hub reads them on import.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import torch
import transformers as hf
from subsets import write_subset

import clefkit
from clefkit.api import Reporter
from support.published_models import cached_folder, configs, write_medical_encoders

GIB = 2**30
T4_GIB = 14.5  # What is left to torch of a T4's 15.
BACKBONES = ("facebook/dinov2-small", "facebook/dinov2-base")
RECIPES = {
    "t4-concepts": None,
    "gpu-concepts": None,
    "t4-captions": "Qwen/Qwen3-VL-2B-Instruct",
    "gpu-captions": "Qwen/Qwen2.5-VL-3B-Instruct",
}
QWEN_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
QWEN_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class StepClock(Reporter):
    """Prints the items a second and the card's peak memory for each progress bar."""

    def note(self, message: str) -> None:
        print(message, flush=True)

    warn = note

    @contextmanager
    def progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        peaks = [0]  # Prediction resets torch's own peak before each batch.
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        yield lambda count: peaks.append(torch.cuda.max_memory_allocated())
        torch.cuda.synchronize()
        rate, peak = total / (time.perf_counter() - started), max(peaks) / GIB
        self.note(f"    [{description.strip()}: {total:,} at {rate:,.1f} a second, {peak:.1f} GiB]")


def write_data(data: Path, folder: Path, count: int) -> Path:
    """Take `count` images for training, and a quarter as many more for valid."""
    ids = sorted(image.stem for image in (data / "train").iterdir())
    splits = {"train": set(ids[:count]), "valid": set(ids[count : count + count // 4])}
    return write_subset(data, folder, splits)


def write_backbone(name: str) -> None:
    folder = cached_folder(Path(HUB.name), name)
    hf.AutoModel.from_config(configs()[name]).save_pretrained(folder)
    hf.BitImageProcessor().save_pretrained(folder)


def write_qwen(name: str, data: Path) -> None:
    """Write a random Qwen-VL whose tokenizer, like the real one, has a token for most words."""
    with (data / "train_captions.csv").open(encoding="utf-8", newline="") as file:
        captions = [caption for _, caption in csv.reader(file)]
    tokenizer: Any = hf.GPT2Tokenizer().train_new_from_iterator(captions, 8000, show_progress=False)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *QWEN_TOKENS.values()], special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    config = configs()[name]
    for role, token in QWEN_TOKENS.items():
        setattr(config, f"{role}_token_id", tokenizer.convert_tokens_to_ids(token))
    for role in ("pad", "bos", "eos"):
        setattr(config.text_config, f"{role}_token_id", tokenizer.eos_token_id)
    is_qwen3 = isinstance(config, hf.Qwen3VLConfig)
    config.text_config.rope_parameters["mrope_section"] = [24, 20, 20] if is_qwen3 else [16, 24, 24]
    folder = cached_folder(Path(HUB.name), name)
    (hf.Qwen3VLProcessor if is_qwen3 else hf.Qwen2_5_VLProcessor)(
        hf.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size),
        tokenizer,
        hf.Qwen2VLVideoProcessor(),
        chat_template=QWEN_TEMPLATE,
    ).save_pretrained(folder)
    with torch.device("cuda"):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--like-t4", action="store_true", help=f"in fp16, within {T4_GIB} GiB")
    arguments = parser.parse_args()
    overrides: dict[str, Any] = {"weights": "optional", "epochs": 2}
    for backbone in BACKBONES:
        write_backbone(backbone)
    write_medical_encoders(Path(HUB.name))
    if vlm := RECIPES[arguments.recipe]:
        write_qwen(vlm, arguments.data)
        overrides["objective"] = "rouge1+support"  # The ranking would need its real models.
    torch.cuda.empty_cache()
    if arguments.like_t4:
        overrides["precision"] = "fp16"
        torch.cuda.set_per_process_memory_fraction(T4_GIB * GIB / torch.cuda.mem_get_info()[1])
    with tempfile.TemporaryDirectory() as work:
        data = write_data(arguments.data.resolve(), Path(work, "data"), arguments.images)
        recipe = clefkit.Recipe.load(arguments.recipe).model_copy(update={"data": data})
        started = time.perf_counter()
        clefkit.build_run(
            recipe, runs=Path(work, "runs"), overrides=overrides, reporter=StepClock()
        )
    seconds = time.perf_counter() - started
    print(f"{arguments.recipe} on {torch.cuda.get_device_name()}: {seconds:.0f} s")


if __name__ == "__main__":
    main()
