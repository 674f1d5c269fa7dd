"""Whole models, transformers' towers and the user's own, on media of any size, against transformers and one process."""

import json
import textwrap

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from commands import call
from harness import assert_same, configured, conversation, joined, long, make_job, parallel, reference, train
from PIL import Image
from pretrained import SIZES, stored
from safetensors.torch import load_file
from whole_models import SHAPES, assert_gradients, ragged_job, store_smolvlm, their_losses, write_video

from mimotrain import pgroups
from mimotrain.mimo_models import ModelDescription, ModelError, ModelSettings, Preprocessor, build_module
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import Config, ConfigError, load_config

LANGUAGE = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4}
ONE_STEP = "optimizer.lr=0 optimizer.clip_grad=0 train.train_iters=1"


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    store_smolvlm(folder / "model", "smolvlm")
    return ragged_job(folder, "model")


@pytest.mark.parametrize(("kind", "options"), [("smolvlm", {}), ("idefics3", {"size": {"longest_edge": 48}})])
def test_smolvlm_gives_transformers_loss_and_gradients(tmp_path, kind, options):
    theirs = store_smolvlm(tmp_path / "model", kind)
    job = ragged_job(tmp_path, "model", videos=kind == "smolvlm")
    outcome = train(job, [*ONE_STEP.split(), f"model.encoders.image.processor={json.dumps(options)}"])
    losses = their_losses(theirs, transformers.AutoProcessor.from_pretrained(tmp_path / "model", **options), job)
    assert (outcome.steps[0].loss, outcome.steps[0].target_tokens) == (
        pytest.approx(losses.mean().item(), 1e-5),
        len(losses),
    )
    losses.mean().backward()
    assert_gradients(outcome.grads[0], outcome.weights, theirs)


def test_an_image_s_layout_is_what_the_processor_makes_of_it(smolvlm):
    from mimotrain.data_collate import MediaSize

    processor, rng = transformers.AutoProcessor.from_pretrained(smolvlm.parent / "model"), np.random.default_rng(0)
    for longest in (16, 40, 70):
        config = load_config(smolvlm, [f"model.encoders.image.processor={{size: {{longest_edge: {longest}}}}}"])
        ours = Preprocessor(config.model.encoders["image"], processor.tokenizer.get_added_vocab())
        for height, width in rng.integers(4, 90, (25, 2)).tolist():
            image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
            theirs = processor(text="<image>", images=[image], size={"longest_edge": longest}, return_tensors="pt")
            assert ours.layout(MediaSize(height, width)).text == processor.decode(theirs["input_ids"][0])
            assert torch.equal(ours.prepare_units(image)["pixel_values"], theirs["pixel_values"][0])


@pytest.mark.parametrize(
    ("nproc", "layout"),
    [
        (4, "tp=2 sp pp=2 full"),
        (2, "cp=2 zero; image colocated"),
        (2, "fsdp2"),
        (2, "mfsdp full"),
        long(4, "tp=2 mfsdp"),
        long(4, "pp=2 vpp=2; image colocated"),
    ],
)
def test_smolvlm_keeps_the_promise(smolvlm, nproc, layout):
    assert_same(train(smolvlm, parallel(layout), nproc), reference(smolvlm))


def test_smolvlm_resumes_in_another_layout_and_exports_with_its_options(smolvlm, tmp_path):
    options = "model.encoders.image.processor.size.longest_edge=48 model.encoders.image.video_processor.num_frames=2"
    first = train(smolvlm, f"{options} train.exit_interval=1 {parallel('; image separate dp=2')}", 3, output=tmp_path)
    second = train(smolvlm, f"{options} {parallel('tp=2')}", 2, output=tmp_path)
    assert_same(joined(first, second), reference(smolvlm, options))
    assert call("export", tmp_path, tmp_path / "out")[0] == 0
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    losses = their_losses(model, transformers.AutoProcessor.from_pretrained(tmp_path / "out"), smolvlm)
    assert json.loads(call("eval", tmp_path)[1])["valid_loss"] == pytest.approx(losses.mean().item(), 1e-5)


def test_cached_features_of_ragged_items_change_nothing(smolvlm, tmp_path):
    frozen = "model.encoders.image.frozen=true"
    assert_same(train(smolvlm, f"{frozen} performance.feature_cache={tmp_path}"), reference(smolvlm, frozen))
    assert list(tmp_path.glob("*/*/*"))


def features(settings, items):
    """Returns the rows that an encoder gives its projector."""
    world = pgroups.start()
    groups = pgroups.create_groups(world, pgroups.Grid(range(1)))
    model = ModelSettings(language=LANGUAGE, encoders={"own": settings})
    [encoder] = build_module(
        ModelDescription.of(model, tokenizer_size=9, seq_length=9), "own", groups, device=world.device
    )
    from mimotrain.data_collate import MediaSize

    media, rows = Preprocessor(model.encoders["own"]), []
    sizes = [MediaSize(x.height, x.width) if isinstance(x, Image.Image) else MediaSize(samples=len(x)) for x in items]
    each = [media.prepare_units(item) for item in items]
    encoder.projector.register_forward_pre_hook(lambda module, args: rows.append(args[0].detach()))
    encoder({key: torch.cat([x[key] for x in each]) for key in each[0]}, [media.layout(size).count for size in sizes])
    return rows[0]


def pooled(tokens, rows, columns):
    """Each square of 2 x 2 patches side by side, by torch's own sliding windows."""
    grid = F.pad(tokens.T.unflatten(1, (rows, columns)), (0, columns % 2, 0, rows % 2))
    return F.unfold(grid, 2, stride=2).unflatten(0, (-1, 4)).permute(2, 1, 0).flatten(1)


@pytest.mark.parametrize("kind", ["dinov2", "siglip2_vision_model", "siglip_vision_model"])
def test_a_tower_gives_transformers_features_and_is_exported_whole(tmp_path, kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, patch_size=4, image_size=12, num_patches=16)
    theirs = stored(transformers.AutoModel.from_config(config), tmp_path / "in")
    processor = {
        "dinov2": transformers.BitImageProcessor(size={"shortest_edge": 24}, crop_size={"height": 20, "width": 16}),
        "siglip2_vision_model": transformers.Siglip2ImageProcessor(patch_size=4, max_num_patches=20),
        "siglip_vision_model": transformers.SiglipImageProcessorPil(size={"height": 12, "width": 12}),
    }[kind]
    processor.save_pretrained(tmp_path / "in")
    images = [Image.effect_noise(shape, 60).convert("RGB") for shape in SHAPES]
    if kind == "siglip_vision_model":
        theirs.post_layernorm = torch.nn.Identity()

    def expected(image):
        inputs = processor(image, return_tensors="pt")
        grid = {"dinov2": (5, 4), "siglip_vision_model": (3, 3)}.get(kind) or inputs["spatial_shapes"][0].tolist()
        return pooled(theirs(**inputs).last_hidden_state[0, kind == "dinov2" :][: grid[0] * grid[1]], *grid)

    [ours] = run_ranks(features, 1, {"from_pretrained": str(tmp_path / "in"), "projector": {"pool": 2}}, images)
    torch.testing.assert_close(ours, torch.cat([expected(image) for image in images]), atol=1e-4, rtol=1e-4)

    tower = f"model.encoders.image.from_pretrained={tmp_path}/in model.encoders.image.projector.pool=2"
    train(make_job(tmp_path), f"{tower} {ONE_STEP} data.valid=null", output="run")
    assert call("export", tmp_path / "run", tmp_path / "out")[0] == 0
    source, exported = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out/image"))
    exported = {key.removeprefix("vision_model."): values for key, values in exported.items()}
    trained = [key for key in exported if kind != "siglip_vision_model" or "post_layernorm" not in key]
    torch.testing.assert_close({key: exported[key] for key in trained}, {key: source[key] for key in trained})


def test_a_long_clip_is_encoded_window_by_window_and_pooled(tmp_path):
    sizes = {"encoder_layers": 1, "encoder_attention_heads": 2, "decoder_layers": 1, "decoder_attention_heads": 2}
    config = transformers.WhisperConfig(d_model=16, num_mel_bins=16, max_source_positions=5, **sizes)
    theirs, extractor = (
        stored(transformers.WhisperModel(config), tmp_path).encoder,
        transformers.WhisperFeatureExtractor(16),
    )
    clips, expected = [np.random.default_rng(size).uniform(-1, 1, size).astype("f") for size in (3900, 700, 1600)], []
    for window in (clip[start : start + 1600] for clip in clips for start in range(0, len(clip), 1600)):
        frames = theirs(extractor(window, sampling_rate=16000, max_length=1600, return_tensors="pt").input_features)[0][
            0
        ]
        expected.append(F.pad(frames, (0, 0, 0, 1)).view(3, 32)[: -(-len(window) // 640)])
    [ours] = run_ranks(features, 1, {"from_pretrained": str(tmp_path), "projector": {"pool": 2}}, clips)
    torch.testing.assert_close(ours, torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_any_towers_go_with_a_whole_model_s_language_model(smolvlm):
    """SmolVLM's tower with a tokenizer that lacks its tokens, beside two from scratch, all on images and videos."""
    small = "num_layers: 1, hidden_size: 16, num_attention_heads: 2, image_size: 8, patch_size: 4"
    encoders = f"a: {{type: siglip2, {small}}}, b: {{type: clip, projector: {{pool: 2}}, {small}}}"
    source = f"from_pretrained: {smolvlm.parent}/model"
    model = [f"model={{language: {{{source}}}, encoders: {{{encoders}, c: {{{source}}}}}}}", "tokenizer=bytes"]
    layout = parallel("; a separate; b colocated").split()
    assert_same(train(smolvlm, [*model, *layout], 2), train(smolvlm, model))


OWN = """
    import pathlib

    import torch
    from torchvision.transforms.v2.functional import pil_to_tensor

    pathlib.Path(__file__).with_name("ran").touch()


    class Pixels(torch.nn.Module):
        modality = "image"

        def __init__(self, width):
            super().__init__()
            self.width, self.linear = width, torch.nn.Linear(3, width)
            self.scale = torch.nn.Parameter(torch.tensor(2.0))

        def count(self, height, width):
            return -(-height // 8), -(-width // 8)

        def prepare(self, image):
            return {"pixels": pil_to_tensor(image)[:, ::8, ::8].flatten(1).T / 255}

        def forward(self, inputs, counts):
            return self.linear(inputs["pixels"]).tanh() * self.scale


    class Gated(torch.nn.Module):
        def __init__(self, inputs, outputs, slope):
            super().__init__()
            self.linear_fc1, self.slope = torch.nn.Linear(inputs, 2 * outputs), slope

        def forward(self, rows):
            return self.slope * torch.nn.functional.glu(self.linear_fc1(rows))


    class Normed(Pixels):
        def __init__(self, width):
            super().__init__(width)
            self.norm = torch.nn.BatchNorm1d(width)
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    job = ragged_job(tmp_path_factory.mktemp("own"))
    (job.parent / "own.py").write_text(textwrap.dedent(OWN))
    projector = {"type": "own.py:Gated", "options": {"slope": 0.5}, "pool": 2}
    encoder = {"type": "own.py:Pixels", "options": {"width": 8}, "projector": projector}
    model = {"language": LANGUAGE | {"num_layers": 2}, "encoders": {"image": encoder}}
    job.write_text(json.dumps(json.loads(job.read_text()) | {"model": model}))
    return job


@pytest.mark.parametrize(
    ("nproc", "layout"), [(2, "tp=2 sp full"), (2, "fsdp2"), long(2, "mfsdp"), long(2, "pp=2; image colocated")]
)
def test_the_user_s_own_classes_keep_the_promise(own, nproc, layout):
    assert_same(train(own, parallel(layout), nproc), reference(own))


def test_the_user_s_own_classes_resume_and_export_but_never_run_unasked(own, tmp_path):
    first = train(own, f"train.exit_interval=1 {parallel('; image separate dp=2')}", 3, output=tmp_path)
    moved = tmp_path / "moved.py"
    moved.write_text(textwrap.dedent(OWN))
    types = [f"model.encoders.image.type={moved}:Pixels", f"model.encoders.image.projector.type={moved}:Gated"]
    second = train(own, [*types, *parallel("zero; image colocated").split()], 2, output=tmp_path)
    assert_same(joined(first, second), reference(own))

    (tmp_path / "ran").unlink()
    for arguments in (["eval"], ["generate", "--prompt", "a"], ["export", tmp_path / "out"]):
        status, output = call(arguments[0], tmp_path, *arguments[1:])
        assert status == 2 and "--trust-code" in output
    assert not (tmp_path / "ran").exists()
    assert call("export", tmp_path, tmp_path / "out", "--trust-code")[0] == 0
    exported = {f"image.tower.{key}": x for key, x in load_file(tmp_path / "out/image/model.safetensors").items()}
    torch.testing.assert_close(exported, {name: x for name, x in second.weights.items() if ".tower." in name})


def test_cached_features_of_the_user_s_own_class_change_nothing(own, tmp_path):
    frozen = "model.encoders.image.frozen=true"
    assert_same(train(own, f"{frozen} performance.feature_cache={tmp_path}"), reference(own, frozen))


def test_a_class_can_be_given_from_python():
    class Local(torch.nn.Linear):
        modality, sampling_rate, width = "audio", 100, 3
        count = prepare = staticmethod(lambda samples: samples // 10)

    encoder = {"type": Local, "options": {"in_features": 2, "out_features": 3}}
    values = load_config("text").model_dump() | {"model": {"language": LANGUAGE, "encoders": {"own": encoder}}}
    config = Config.model_validate_json(Config(**values).model_dump_json())
    assert Preprocessor(config.model.encoders["own"]).count(70) == 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (parallel("; image separate tp=2"), "tp does not work with type .*Pixels"),
        (parallel("; image separate pp=2"), "pp does not work with type .*Pixels"),
        ("model.encoders.image.patch_size=4", "patch_size does nothing for your own class"),
        ("model.encoders.image.options.depth=4", "cannot be built with the options.*depth"),
        ("model.encoders.image.processor.size=4", "processor does nothing for your own class"),
        ("model.encoders.image.type={folder}/own.py:Normed", "BatchNorm1d .norm., whose statistics"),
        ("model.encoders.image.type={folder}/own.py:Absent", "Absent cannot be loaded: AttributeError"),
        ("model.encoders.image.type=vit", "'vit' is none of .*clip, dinov2"),
    ],
)
def test_what_cannot_work_is_refused_by_name(own, overrides, message):
    with pytest.raises((ConfigError, ModelError), match=message):
        Preprocessor(configured(own, overrides.format(folder=own.parent)).model.encoders["image"])


def test_an_unknown_model_is_refused_with_the_known_ones(tmp_path):
    transformers.AutoConfig.for_model("paligemma").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"model_type paligemma, for which .* no causal.*idefics3.*llava.*smolvlm"):
        load_config("digits", [f"model.from_pretrained={tmp_path}"])


@pytest.mark.long
@pytest.mark.download
@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct"])
def test_the_real_smolvlm_gives_transformers_ids_and_loss(tmp_path, name):
    from whole_models import our_ids, their_inputs

    source, options = f"HuggingFaceTB/{name}", {"size": {"longest_edge": 1024}} if "2" not in name[:8] else {}
    job = ragged_job(tmp_path, source)
    if options:
        for number, shape in enumerate([(600, 200), (90, 300), (40, 30)]):
            Image.effect_mandelbrot(shape, (-2, -1, 1, 1), 30).save(tmp_path / f"{number}.png")
        records = [conversation("<image>What is it?", "A fractal.", image=[f"{number}.png"]) for number in range(3)]
    else:
        write_video(tmp_path / "clip.mp4", (96, 64), frames=25)
        records = [conversation("<video>What is it?", "Noise.", video=["clip.mp4"])]
    (tmp_path / "train.json").write_text(json.dumps(records))
    overrides = [f"model.encoders.image.processor={json.dumps(options)}", "data.seq_length=1024", "data.valid=null"]
    overrides += [
        "model.language.frozen=true",
        "model.encoders.image.frozen=true",
        f"batch.global_batch_size={len(records)}",
        "batch.micro_batch_size=1",
    ]
    processor = transformers.AutoProcessor.from_pretrained(source, **options)
    expected = [their_inputs(processor, record, tmp_path)[0]["input_ids"][0].tolist() for record in records]
    assert our_ids(configured(job, overrides)) == expected
    with torch.no_grad():
        model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
        loss = their_losses(model, processor, job).mean().item()
    assert train(job, [*overrides, *ONE_STEP.split()]).steps[0].loss == pytest.approx(loss, abs=1e-4)
