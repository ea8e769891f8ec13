"""Run by `make test-slow`, which installs Composer."""

import logging

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.support import Net, assert_close, assert_fast, image

pytestmark = pytest.mark.slow


def fit(algorithms, duration="2ep", **options):
    from composer import Trainer
    from composer.models import ComposerClassifier

    torch.manual_seed(0)
    model = ComposerClassifier(Net(), num_classes=10)
    data = DataLoader(TensorDataset(image(10), torch.randint(10, (10,))), batch_size=4)
    trainer = Trainer(
        model=model, train_dataloader=data, eval_dataloader=data, max_duration=duration, algorithms=algorithms,
        optimizers=torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), device="cpu", progress_bar=False, **options,
    )  # fmt: skip
    trainer.fit()
    return trainer


def outcome(trainer):
    return [dict(trainer.state.model.state_dict()), trainer.state.eval_metrics["eval"]["CrossEntropy"].compute()]


def algorithm(**options):
    from autolayout.integrations.composer import AutoLayout

    return AutoLayout([image(4), torch.zeros(4, dtype=torch.long)], **options)


def test_a_measured_plan_trains_like_the_original_and_is_logged(caplog):
    with caplog.at_level(logging.INFO, "autolayout"):
        trainer = fit([used := algorithm(budget=2, pin={torch.nn.Conv2d: "relaid_conv"})])
    assert_close(outcome(trainer), outcome(fit([])), 1e-3)
    assert_fast(trainer.state.model)
    assert used.report.speedup and str(used.report) in caplog.text


def test_without_a_sample_calls_are_planned_as_they_come():
    from autolayout.integrations.composer import AutoLayout

    trainer = fit([used := AutoLayout(strategy="channels_last", plan_after=0)])
    assert_close(outcome(trainer), outcome(fit([])), 1e-3)
    assert used.report.plan["applied"]


def test_a_checkpoint_resumes_without_the_algorithm(tmp_path):
    fit([algorithm(strategy="channels_last")], "1ep").save_checkpoint(str(tmp_path / "last.pt"))
    assert_close(outcome(fit([], load_path=str(tmp_path / "last.pt"))), outcome(fit([])), 1e-3)
