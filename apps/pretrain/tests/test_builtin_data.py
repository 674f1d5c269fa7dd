import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from mimotrain.pretrain.config import ConfigError
from mimotrain.pretrain.data.builtin import resolve_source


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_ranks_that_start_together_get_one_whole_copy_of_the_digits(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        paths = [Path(path) for path in pool.map(resolve_source, ["builtin:digits/train", "builtin:digits/valid"])]
    train, valid = (json.loads(path.read_text()) for path in paths)
    assert (len(train), len(valid)) == (1500, 297)
    assert [record["conversations"][1]["value"] for record in train[:3]] == ["0", "1", "2"]
    with Image.open(paths[0].parent / train[0]["image"]) as image:
        assert (image.size, image.getpixel((3, 0))) == ((8, 8), 13 * 255 // 16)
    assert list((tmp_path / "mimotrain").iterdir()) == [paths[0].parent]


def test_held_out_text_is_not_trained_on():
    train, valid = (Path(resolve_source(f"builtin:text/{split}")).read_text("utf-8") for split in ("train", "valid"))
    assert len(train) > 10 * len(valid) > 50_000
    assert not set(train.split("\n\n")) & set(valid.split("\n\n"))


def test_other_sources():
    assert resolve_source("my.txt") == "my.txt"
    with pytest.raises(ConfigError, match="builtin:digits/valid"):
        resolve_source("builtin:digits/test")


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "mimotrain").touch()
    with pytest.raises(ConfigError, match="XDG_CACHE_HOME"):
        resolve_source("builtin:text/train")
