"""A warm-up, a curve, a final rate and a weight decay for each module."""

import math

import pytest
from commands import call
from harness import assert_bitwise, configured, joined, make_job, parallel, reference, train

from mimotrain.pretrain import ConfigError, load_config
from mimotrain.pretrain.config import Plan

SHARED = "train.train_iters=6 optimizer.lr=4e-3 optimizer.min_lr=1e-3 optimizer.lr_decay_style=linear"
SHARED += " optimizer.lr_warmup_iters=2"


def own(module, keys):
    return " ".join(f"optimizer.modules.{module}.{key}" for key in keys.split())


IMAGE = own("image", "lr=1e-3 projector_lr=2e-3 lr_warmup_samples=32 lr_decay_style=constant weight_decay=0")
AUDIO = own("audio", "lr_warmup_iters=0 lr_decay_style=cosine lr_decay_iters=4 min_lr=2e-3 weight_decay=0.5")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("schedules"), clips=[0])  # No record has a clip.


def test_each_module_follows_its_own_schedule(job):
    outcome = train(job, f"{SHARED} {IMAGE} {AUDIO}")
    rates = {
        "language/lr": [0, 2, 4, 3.25, 2.5, 1.75],
        "image/lr": [0, 0.25, 0.5, 0.75, 1, 1],
        "image/projector_lr": [0, 0.5, 1, 1.5, 2, 2],
        "audio/lr": [4, 3 + 0.5**0.5, 3, 3 - 0.5**0.5, 2, 2],
    }
    for key, expected in rates.items():
        assert [1e3 * step.metrics[key] for step in outcome.steps] == pytest.approx(expected), key
    assert [1e3 * step.lr for step in outcome.steps] == pytest.approx(rates["language/lr"])
    # Without clips, decay is all that moves the audio encoder.
    name = "audio.layers.0.attention.query.weight"
    start = reference(job, "optimizer.lr=0").weights[name]
    shrunk = start * math.prod(1 - 0.5 * rate / 1e3 for rate in rates["audio/lr"])
    assert (outcome.weights[name] - shrunk).norm() < 1e-6 * start.norm()


@pytest.mark.long
def test_they_go_on_after_a_resume_in_another_layout(job, tmp_path):
    options = f"{SHARED} {IMAGE} {AUDIO} numerics=bitwise"
    first = f"{options} train.exit_interval=3 {parallel('zero; image separate')}"
    parts = train(job, first, 3, output=tmp_path), train(job, options, output=tmp_path)
    assert_bitwise(joined(*parts), reference(job, options))


def test_plan_shows_each_module_s_own(job):
    status, said = call("plan", job, *f"{SHARED} {AUDIO}".split())
    assert status == 0 and "the learning rate of audio" in said and "ends its cosine decay at 0.002" in said


@pytest.mark.parametrize("frozen", [False, True])
def test_plan_shows_a_projector_s_peak_and_none_for_a_frozen_tower(job, frozen):
    status, said = call("plan", job, own("image", "projector_lr=0.05"), f"model.encoders.image.frozen={frozen}")
    assert status == 0 and "the learning rate of image's projector" in said and "its peak of 0.05" in said
    assert said.count("the learning rate of image") == 2 - frozen


def test_a_new_shared_curve_displaces_keys_of_the_modules_that_follow_it(job, tmp_path):
    modules = "{image: {min_lr: 1e-4, lr_decay_iters: 3}, audio: {min_lr: 2e-4, lr_decay_style: cosine}}"
    (tmp_path / "job.yaml").write_text(job.read_text().replace("constant}", f"linear, modules: {modules}}}"))
    image, audio = load_config(tmp_path / "job.yaml", ["optimizer.lr_decay_style=constant"]).optimizer.modules.values()
    assert (image.min_lr, image.lr_decay_iters, audio.min_lr) == (None, None, 2e-4)


def test_an_override_displaces_the_module_s_other_units(job, tmp_path):
    text = job.read_text().replace("constant}", "constant, modules: {image: {lr_warmup_iters: 3}}}")
    (tmp_path / "job.yaml").write_text(text)
    config = load_config(tmp_path / "job.yaml", [own("image", "lr_warmup_fraction=0.5")])
    assert Plan.of(config, 1).horizon_of("image").warmup_samples == 16


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (own("image", "min_lr=1e-4"), "for modules.image, min_lr does nothing with lr_decay_style constant"),
        (own("image", "lr_decay_style=WSD"), "for modules.image, lr_decay_style WSD needs"),
        (own("image", "lr_warmup_iters=1 lr_warmup_tokens=9"), "for modules.image, .* give the same length"),
        (f"{SHARED} {own('image', 'projector_lr=1e-4 min_lr=1e-3')}", "min_lr 0.001 is above lr 0.0001"),
        (f"{SHARED} {own('image', 'lr_decay_iters=2')}", "for optimizer.modules.image, lr_decay_iters ends the decay"),
        (f"model.language.frozen=true {own('language', 'weight_decay=0')}", "weight_decay does nothing, because"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_with_its_module(job, overrides, message):
    with pytest.raises(ConfigError, match=message):
        Plan.of(configured(job, overrides), 1)
