import copy

import pytest
import torch

import autolayout
from tests.capture.support import Middle, assert_one_graph, captured, sample
from tests.support import assert_close, assert_fast, assert_same, forced, operators, optimized_pair


@pytest.mark.parametrize("name", ["resnet10t", "tf_mobilenetv3_small_minimal_100", "convnext_atto"])
def test_timm(name):
    model = pytest.importorskip("timm").create_model(name).eval()
    fast, twin = optimized_pair(model, torch.randn(2, 3, 64, 64))
    x = torch.randn(1, 3, 96, 96)
    assert_same(fast, twin, x)
    assert_fast(fast)
    with torch.no_grad():
        assert_close(fast.forward_features(x), twin.forward_features(x))


def test_a_detector_keeps_its_python_and_its_backbone_is_converted():
    detection = pytest.importorskip("torchvision.models.detection")
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3).eval()
    images = [torch.rand(3, 90, 120)]
    fast = forced(model, (images,))
    with torch.no_grad():
        assert_close(fast(images)[0]["scores"], model(images)[0]["scores"])
    counts = autolayout.report_of(fast).model
    assert counts["convolutions_in_graph"] == counts["convolutions"]


def test_memory_mapped_transformers_weights_get_the_fast_path(tmp_path):
    transformers = pytest.importorskip("transformers")
    kind = transformers.ResNetForImageClassification
    kind(transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1])).save_pretrained(tmp_path)
    model, x = kind.from_pretrained(tmp_path), torch.randn(2, 3, 32, 32)
    twin, fast = copy.deepcopy(model), forced(model, {"pixel_values": x})
    with torch.no_grad():
        assert_close(fast(pixel_values=x), twin(pixel_values=x))
        assert operators(fast, x)["aten::batch_norm"] == 0
        assert_fast(fast)
        fast.save_pretrained(tmp_path / "again")
        assert_close(kind.from_pretrained(tmp_path / "again")(x), twin(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForImageClassification", "microsoft/resnet-50"),
        ("AutoModelForObjectDetection", "facebook/detr-resnet-50"),
    ],
)
def test_pretrained_checkpoints(kind, name):
    model, x = getattr(pytest.importorskip("transformers"), kind).from_pretrained(name), torch.randn(1, 3, 160, 160)
    fast = forced(model, {"pixel_values": x})
    with torch.no_grad():
        assert_close(fast(pixel_values=x).logits, model(pixel_values=x).logits, 1e-3)
        with autolayout.coverage() as seen:
            fast(x)
        assert seen.optimized >= 37
    assert autolayout.fallbacks(fast) == {}


@torch.no_grad()
def test_the_queries_of_transformers_are_guards():
    utils = pytest.importorskip("transformers.utils.import_utils")
    model, x = Middle(lambda h: -h if utils.is_tracing(h) else h).eval(), sample()
    fast, capture = captured(model, x)
    assert_close(fast(x), model(x))
    assert_one_graph(fast, capture)


def whisper_encoder():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "encoder_layers": 1, "encoder_attention_heads": 2}
    config = transformers.WhisperConfig(**sizes, max_source_positions=10, num_mel_bins=4)
    return transformers.models.whisper.modeling_whisper.WhisperEncoder(config), lambda step: (torch.randn(step, 4, 20),)


def conditional_unet():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(32,), layers_per_block=1, cross_attention_dim=8, attention_head_dim=2, **blocks
    )
    return model, lambda step: (torch.randn(1, 4, 4, 4), 100 * step, torch.randn(1, 3, 8))


@pytest.mark.slow
@pytest.mark.parametrize("build", [whisper_encoder, conditional_unet])
@torch.no_grad()
def test_a_library_model_is_one_graph_whatever_else_its_library_does(build):
    model, arguments = build()
    fast, capture = captured(model.eval(), *arguments(1))
    transformers = pytest.importorskip("transformers")
    transformers.MobileNetV2Model(transformers.MobileNetV2Config(depth_multiplier=0.1))  # enters a registry
    fast.note = "unrelated"
    for step in (1, 2, 3):
        args = arguments(step)
        assert_close(fast(*args)[0], model(*args)[0])
    assert_one_graph(fast, capture)
