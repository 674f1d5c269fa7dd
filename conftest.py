import functools
import os

import PIL
import pytest
import torch

from mimotrain.pgroups.testing import preload

preload(
    "mimotrain.pretrain.training.loop",
    "mimotrain.pgroups.collection",
    "megatron.core.dist_checkpointing.strategies.fully_parallel",
    *(f"PIL.{plugin}" for plugin in PIL._plugins),
    "transformers.models.clip.image_processing_pil_clip",
    "transformers.models.llava.modeling_llava",
    "transformers.models.whisper.feature_extraction_whisper",
    "pytest",
)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, without hiding the models that they have downloaded."""
    os.environ.setdefault("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_addoption(parser):
    parser.addoption("--rehearse-gpu", action="store_true", help="run the tests marked gpu on the CPU")


@pytest.fixture
def gpu_backend(request):
    """The backend that puts a test's ranks on a GPU, or on the CPU in a rehearsal."""
    return "gloo" if request.config.getoption("rehearse_gpu") else "nccl"


@functools.cache
def hub_answers():
    from huggingface_hub import hf_hub_download

    try:
        return bool(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json"))
    except OSError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("download") and not hub_answers():
        pytest.skip("needs the Hugging Face hub")
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or item.config.getoption("rehearse_gpu")):
        pytest.skip("needs a CUDA device")
