import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.support import Net, assert_close, assert_fast, image

lightning = pytest.importorskip("lightning.pytorch")
from autolayout.integrations.lightning import AutoLayout  # noqa: E402

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.losses = Net(), []

    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.losses.append(self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def fit(callbacks, epochs=2, checkpoint=None, **options):
    model = Classifier()
    data = DataLoader(TensorDataset(image(10), torch.randint(10, (10,))), batch_size=4)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **QUIET, **options)
    trainer.fit(model, data, data, ckpt_path=checkpoint)
    return trainer, model


def outcome(model):
    return [dict(model.state_dict()), model.losses[-3:]]


def callback(sample=None):
    return AutoLayout(image(4) if sample is None else sample, strategy="channels_last")


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("bf16-mixed", 0.1)])
def test_training_ends_where_the_originals_does(precision, tolerance):
    _, model = fit([callback({"net": image(4)})], precision=precision)
    assert_close(outcome(model), outcome(fit([], precision=precision)[1]), tolerance)
    assert_fast(model.net)


@pytest.mark.parametrize("first", [False, True])
def test_resuming_from_a_checkpoint_of_either_kind(tmp_path, first):
    fit([callback()] * first, 1)[0].save_checkpoint(tmp_path / "last.ckpt")
    _, model = fit([callback()], 2, tmp_path / "last.ckpt")
    assert_close(outcome(model), outcome(fit([])[1]), 1e-3)
    assert_fast(model.net)


def test_without_a_sample_calls_are_planned_as_they_come():
    _, model = fit([used := AutoLayout(strategy="channels_last", plan_after=0)])
    assert {call["mode"]: call["applied"] for call in used.reports["net"].plan["calls"]} == {
        "training": 1,
        "inference": 1,
    }
    assert_close(outcome(model), outcome(fit([])[1]), 1e-3)


def test_bad_arguments():
    with pytest.raises(TypeError, match="bugdet"):
        AutoLayout(image(), bugdet=1)
    with pytest.raises(ValueError, match="no child named 'nett'"):
        fit([callback({"net": image(), "nett": image()})])
