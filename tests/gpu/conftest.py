import shutil

import pytest
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from support import rows

_IMAGES = {"train": 40, "valid": 4, "test": 4}
_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


@pytest.fixture(scope="session")
def few(sample, tmp_path_factory):
    """A few images of each split of the sample, and in `unseen` beside them a few more."""
    data = tmp_path_factory.mktemp("few") / "data"
    for split, count in _IMAGES.items():
        images = sorted((sample / split).iterdir())[:count]
        _copy(images, data / split)
        ids = {image.stem for image in images}
        for table in sample.glob(f"{split}_*.csv"):
            kept = [f"{key},{cell}\n" for key, cell in rows(table).items() if key in ids]
            header = table.read_text().splitlines(keepends=True)[0]
            (data / table.name).write_text("".join([header, *kept]))
    shutil.copy(sample / "cui_mapping.csv", data)
    _copy(sorted((sample / "test").iterdir())[-5:], data.parent / "unseen")
    return data


@pytest.fixture
def unseen(few):
    return few.parent / "unseen"


@pytest.fixture
def work():
    """The device and precision of each linear or convolutional layer that has run, as a set."""
    seen = set()

    def record(module, inputs, output):
        if isinstance(module, nn.Linear | nn.Conv2d) and not output.is_meta:
            seen.add((output.device.type, _NAMES[str(output.dtype).removeprefix("torch.")]))

    with register_module_forward_hook(record):
        yield seen


def _copy(files, folder):
    folder.mkdir(parents=True)
    for file in files:
        shutil.copy(file, folder)
