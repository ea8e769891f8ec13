import copy

import pytest
import torch

import autolayout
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
        assert operators(fast, x)["mkldnn::_convolution_pointwise"] >= 37
    assert autolayout.fallbacks(fast) == {}
