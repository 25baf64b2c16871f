"""`clipscore`, `refclipscore` and `similarity`, on tiny models in the published file layouts."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import CLIPTokenizer, SiglipConfig, SiglipImageProcessorPil, SiglipModel

from clefkit.api import Evaluation, ImageFile, Reporter, UnavailableError
from clefkit_plugins.metrics import clip_network
from clefkit_plugins.metrics.image_text import ClipScore, RefClipScore, Similarity
from support.tiny_metric_models.image_text import (
    RELEASE,
    VOCABULARY,
    WEIGHTS,
    draw,
    insight_shapes,
    write_clip,
    write_insight,
    write_tokenizer,
)

PAIRS = [
    ("Chest X-ray showing a 3.5 cm mass.", "The chest radiograph shows a mass."),
    ("The patient\u2019s \u201cT2\u201d \ufb01lm, 5 \u00b5m", "The patient's T2 film"),
    ("CT of the chest " * 40, "CT"),
    ("  Sj\u00f6gren\u202f&amp; <b>  \u039f\u03a3\n", "MRI of the head"),
    ("", "Ultrasound of the liver"),
    ("the", "the"),
    ("", ""),
    ("Chest X-ray showing a 3.5 cm mass.", "Angiogram " * 40),
]
SHAPES = [(64, 64), (227, 224), (90, 301), (500, 333), (40, 30), (231, 224), (50, 50), (77, 99)]

# From jmhessel/clipscore on openai/CLIP, with the same tensors, merges, images and texts, except
# for the 1 of two empty texts.
CLIPSCORE = [1.569143, 1.106697, 1.364921, 0.622207, 1.027175, 1.264925, 1.0, 1.948302]
REFCLIPSCORE = [1.157723, 1.022919, 1.117523, 0.74263, 0.951216, 1.116969, 1.0, 1.089073]
# From `compute_similarity` of the organisers' evaluators on MedImageInsights' own code, under
# transformers 4.49: in evaluation mode, and then in training mode as they run it, given the same
# random numbers.
SIMILARITY_2025 = [1.150561, 0.796016, 1.888851, 1.023314, 0.79667, 1.917274, 1.0, 0.694776]
SIMILARITY_2026 = [1.210682, 0.881918, 1.590594, 1.016616, 0.0, 1.917393, 0.0, 1.184632]


def write_split(folder):
    images = []
    for number, (width, height) in enumerate(SHAPES):
        pixels = np.random.default_rng(number).integers(256, size=(5, 5, 3), dtype=np.uint8)
        pixels = pixels[np.arange(height) * 5 // height][:, np.arange(width) * 5 // width]
        path = folder / f"{number}.jpg"
        Image.fromarray(pixels if number % 2 else pixels[..., 0]).save(path, "PNG")
        images.append(ImageFile(id=str(number), path=path, digest=f"pixels {number}"))
    predicted, gold = zip(*PAIRS, strict=True)
    return Evaluation(ids=[one.id for one in images], predicted=predicted, gold=gold, images=images)


class ProgressRecorder(Reporter):
    def __init__(self):
        self.totals, self.warnings = {}, []

    def warn(self, message):
        self.warnings.append(message)

    def progress(self, description, total):
        self.totals[description.split()[-1]] = total
        return super().progress(description, total)


def measure_and_count(metric, evaluation):
    """Return the values, and how many images were embedded for them."""
    recorder = ProgressRecorder()
    return metric.measure(evaluation, recorder), recorder.totals["images"]


def pick(evaluation, rows):
    fields = ("ids", "predicted", "gold", "images")
    return replace(evaluation, **{f: [getattr(evaluation, f)[n] for n in rows] for f in fields})


def close(values):
    return pytest.approx(values, abs=2e-5)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    # A GPU rounds convolutions more coarsely than these tests allow.
    target = "clefkit_plugins.metrics.clip_network.best_device"
    monkeypatch.setattr(target, lambda: torch.device("cpu"))


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip")


@pytest.fixture
def insight(tmp_path):
    return write_insight(tmp_path / "insight")


@pytest.fixture
def split(tmp_path):
    return write_split(tmp_path)


@pytest.fixture(params=["clip", "insight"])
def metric(request):
    kind = ClipScore if request.param == "clip" else Similarity
    return kind(model=str(request.getfixturevalue(request.param)))


def test_clipscore_matches_its_authors(clip, split, capfd):
    capfd.readouterr()
    assert ClipScore(model=str(clip)).measure(split, Reporter()) == close(CLIPSCORE)
    assert capfd.readouterr() == ("", "")


def test_refclipscore_matches_its_authors(clip, split):
    assert RefClipScore(model=str(clip)).measure(split, Reporter()) == close(REFCLIPSCORE)


def test_refclipscore_is_zero_unless_both_cosines_are_positive(split, monkeypatch):
    images, references = [[1, 0], [-1, 0], [-1, 0], [0.6, 0.8]], [[-1, 0], [1, 0], [-1, 0], [1, 0]]
    vectors = np.array(images), np.array([[1, 0]] * 4 + references)
    monkeypatch.setattr(RefClipScore, "_embed", lambda *_: vectors)
    monkeypatch.setattr(RefClipScore, "load_encoder", lambda *_: None)
    assert RefClipScore().measure(pick(split, range(4)), Reporter()) == close([0, 0, 0, 1.2])


def test_the_prefix_is_plain_text(clip, split):
    split = pick(split, range(4))
    spelt_out = replace(split, predicted=[f"A photo depicts {text}" for text in split.predicted])
    values = ClipScore(model=str(clip), prefix="").measure(spelt_out, Reporter())
    assert values == close(CLIPSCORE[:4])


def test_similarity_matches_the_organisers(insight, split):
    assert Similarity(model=str(insight)).measure(split, Reporter()) == close(SIMILARITY_2026)


def test_similarity_without_noise_and_with_the_empty_rule_of_2025(insight, split):
    metric = Similarity(model=str(insight / RELEASE), stochastic_depth=False, zero_if_empty=False)
    assert metric.measure(split, Reporter()) == close(SIMILARITY_2025)


def test_a_value_depends_on_neither_batch_nor_order(metric, split, monkeypatch):
    values = metric.measure(split, Reporter())
    monkeypatch.setattr("clefkit_plugins.metrics.image_text._TEXT_BATCH", 2)
    monkeypatch.setattr("clefkit_plugins.metrics.clip_network.Clip.image_batch", 3)
    monkeypatch.setattr(
        "clefkit_plugins.metrics.medimageinsight_network.InsightEncoders.image_batch", 3
    )
    rows = [7, 2, 0, 2, 5, 1, 3]
    recorder = ProgressRecorder()
    assert metric.measure(pick(split, rows), recorder) == close([values[row] for row in rows])
    assert recorder.totals == {"images": 6, "captions": 5}


def test_cached_images_are_embedded_again_only_if_they_change(metric, split, tmp_path):
    cached = replace(split, cache=tmp_path / "cache" / "metric")
    values, embedded = measure_and_count(metric, cached)
    assert embedded == len(SHAPES)
    assert measure_and_count(metric, cached) == (values, 0)
    Image.new("L", (9, 9), 70).save(split.images[0].path)
    split.images[0] = replace(split.images[0], digest="grey")
    assert measure_and_count(metric, cached) == (close(metric.measure(split, Reporter())), 1)


def test_the_cache_tells_weights_and_options_apart(insight, clip, split, tmp_path):
    cached = replace(split, cache=tmp_path / "cache")
    metrics = [Similarity(model=str(insight), stochastic_depth=on) for on in (True, False)]
    metrics.append(ClipScore(model=str(clip)))
    assert [measure_and_count(metric, cached)[1] for metric in metrics] == [len(SHAPES)] * 3
    write_insight(insight, seed=99)
    write_clip(clip, seed=99)
    assert [measure_and_count(metric, cached)[1] for metric in metrics] == [len(SHAPES)] * 3


def test_the_cache_drops_its_oldest_vectors(insight, split, tmp_path, monkeypatch):
    monkeypatch.setattr("clefkit_plugins.metrics.image_text._CACHE_BYTES", 5 * 5000)
    metric, cached = Similarity(model=str(insight)), replace(split, cache=tmp_path / "cache")
    measure_and_count(metric, cached)
    assert measure_and_count(metric, pick(cached, range(3, 8)))[1] == 0
    assert measure_and_count(metric, cached) == (close(SIMILARITY_2026), 3)


@pytest.mark.parametrize("obstacle", ["cache", "cache/images.sqlite"])
def test_an_unusable_cache_costs_only_a_warning(obstacle, insight, split, tmp_path):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("not a database " * 20)
    recorder, cached = ProgressRecorder(), replace(split, cache=tmp_path / "cache")
    assert Similarity(model=str(insight)).measure(cached, recorder) == close(SIMILARITY_2026)
    assert len(recorder.warnings) == 1


def test_a_cut_off_image_is_named_and_finished_batches_are_kept(insight, split, tmp_path):
    metric, cached = Similarity(model=str(insight)), replace(split, cache=tmp_path / "cache")
    last = ImageFile(id="last", path=tmp_path / "last.jpg", digest="last")
    split.images[3].open().save(last.path)
    last.path.write_bytes(last.path.read_bytes()[:2000])
    longer = replace(pick(cached, [*range(8), 0]), images=[*split.images, last])
    with pytest.raises(UnavailableError, match=r"last\.jpg cannot be decoded"):
        metric.measure(longer, Reporter())
    assert measure_and_count(metric, cached)[1] == 0


def test_unusual_image_files_score_as_what_they_show(insight, split, tmp_path):
    grey = np.array(split.images[0].open().convert("L"))
    grey[0, :2] = 0, 255
    upright, sideways = Image.fromarray(grey), Image.Exif()
    sideways[0x0112] = 6
    upright.save(split.images[0].path, "PNG")
    Image.fromarray(grey.astype(np.uint16) * 257).save(split.images[1].path, "PNG")
    upright.convert("RGBA").save(split.images[2].path, "PNG")
    upright.convert("CMYK").save(split.images[3].path, "TIFF")
    upright.rotate(90).save(split.images[4].path, "PNG", exif=sideways)
    same_caption = replace(pick(split, [0] * 5), images=split.images[:5])
    values, embedded = measure_and_count(
        Similarity(model=str(insight), stochastic_depth=False), same_caption
    )
    assert values[0] > 0
    assert (values, embedded) == (close(values[:1] * 5), 5)


@pytest.mark.parametrize("kind", [ClipScore, RefClipScore, Similarity])
def test_missing_images_are_reported_before_the_model_is_fetched(kind, split):
    with pytest.raises(UnavailableError, match="needs the images"):
        kind().measure(replace(split, images=None), Reporter())
    split.images[2] = replace(split.images[2], digest="")
    with pytest.raises(UnavailableError, match=r"1 of the images .*2\.jpg"):
        kind().measure(split, Reporter())


def test_missing_tensors_are_never_left_random(clip, insight, split):
    tensors = torch.load(clip / "pytorch_model.bin", weights_only=True)
    del tensors["text_projection.weight"]
    torch.save(tensors, clip / "pytorch_model.bin")
    with pytest.raises(UnavailableError, match=r"missing, such as text_projection\.weight"):
        ClipScore(model=str(clip)).measure(split, Reporter())
    tensors = draw(insight_shapes(), 0)
    del tensors["lang_projection"]
    save_file(tensors, insight / WEIGHTS)
    with pytest.raises(UnavailableError, match="missing, such as lang_projection"):
        Similarity(model=str(insight)).measure(split, Reporter())


def test_half_precision_weights_run_in_full_precision(insight, split, tmp_path):
    rounded = {name: tensor.half() for name, tensor in load_file(insight / WEIGHTS).items()}
    widened = shutil.copytree(insight, tmp_path / "widened")
    save_file(rounded, insight / WEIGHTS)
    save_file({name: tensor.float() for name, tensor in rounded.items()}, widened / WEIGHTS)
    half, full = (Similarity(model=str(f)).measure(split, Reporter()) for f in (insight, widened))
    assert half == close(full)


def test_a_missing_tokenizer_is_refused(metric, split):
    for pattern in ("vocab.json", "merges.txt"):
        next(Path(metric.model).rglob(pattern)).unlink()
    with pytest.raises(UnavailableError, match="tokenizer"):
        metric.measure(split, Reporter())


def test_a_clone_without_its_large_files_is_refused(metric, split):
    folder = Path(metric.model)
    next(file for end in ("*.pt", "*.bin") for file in folder.rglob(end)).write_text("oid sha256:0")
    with pytest.raises(UnavailableError, match="git lfs pull") as refusal:
        metric.measure(split, Reporter())
    assert "weights_only" not in str(refusal.value)


def test_another_architecture_is_refused(clip, insight, split):
    (clip / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UnavailableError, match="its type is 'bert'"):
        ClipScore(model=str(clip)).measure(split, Reporter())
    config = insight / RELEASE / "config.yaml"
    config.write_text(config.read_text().replace("AUTOGRESSIVE: false", "AUTOGRESSIVE: true"))
    with pytest.raises(UnavailableError, match=r"AUTOGRESSIVE in config\.yaml must be False"):
        Similarity(model=str(insight)).measure(split, Reporter())


def test_importing_the_metrics_loads_nothing_heavy():
    code = (
        "import sys, clefkit_plugins.metrics.image_text\n"
        "print(sorted({'torch', 'transformers', 'PIL', 'ftfy', 'yaml'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_judge_needs_its_files_only_once(metric, split):
    expected, judge = metric.measure(split, Reporter()), metric.judge(split.gold, Reporter())
    shutil.rmtree(metric.model)
    assert judge(split) == close(expected)


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip")
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2}
    layers |= {"hidden_size": 8, "intermediate_size": 8}
    text, vision = layers | {"vocab_size": VOCABULARY}, layers | {"image_size": 32}
    model = SiglipModel(SiglipConfig(text_config=text, vision_config=vision))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    model.load_state_dict(draw(shapes, seed=1))
    model.save_pretrained(folder)
    SiglipImageProcessorPil(size={"height": 32, "width": 32}, resample=2).save_pretrained(folder)
    write_tokenizer(folder)
    CLIPTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


def test_siglip_embeds_as_transformers_does(siglip, split):
    texts = ["ct", "chest x-ray", "ct of the chest " * 40]
    images = split.images[1:4]
    tokens = CLIPTokenizer.from_pretrained(siglip)(
        texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt"
    )
    processor = SiglipImageProcessorPil.from_pretrained(siglip)
    pixels = processor([image.open() for image in images], return_tensors="pt")
    with torch.no_grad():
        output = SiglipModel.from_pretrained(siglip)(input_ids=tokens.input_ids, **pixels)
    encoder = ClipScore(model=str(siglip)).load_encoder(Reporter())
    assert encoder.embed_images(images) == pytest.approx(output.image_embeds.numpy(), abs=1e-5)
    assert encoder.embed_texts(texts) == pytest.approx(output.text_embeds.numpy(), abs=1e-5)


def test_a_judge_embeds_again_only_what_its_memory_cannot_hold(siglip, split, monkeypatch):
    monkeypatch.setattr(clip_network, "_IMAGES_IN_MEMORY", 5)
    compare, recorder = ClipScore(model=str(siglip)).prepare([], Reporter()), ProgressRecorder()
    first = list(compare(split, recorder))
    assert recorder.totals == {"images": 8, "captions": 6}
    assert list(compare(split, recorder)) == pytest.approx(first, abs=1e-6)
    assert recorder.totals == {"images": 3, "captions": 0}
