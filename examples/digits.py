"""Train a small network on scikit-learn's digits, as it is and optimized, and print both accuracies."""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn

import autolayout


def network() -> nn.Module:
    layers = []
    for inputs, outputs in ((1, 32), (32, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int = 4) -> float:
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    held_out, seen = torch.randperm(len(images)).tensor_split([400])
    for _ in range(epochs):
        model.train()
        for batch in seen[torch.randperm(len(seen))].split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    with torch.no_grad():
        return (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()


def main(**options: object) -> tuple[float, float, nn.Module]:
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1), torch.tensor(digits.target)
    torch.manual_seed(0)
    model = network()
    fast = autolayout.optimize(copy.deepcopy(model), images[:64], **options)
    print(autolayout.report_of(fast))
    before, after = train(model, images, labels), train(fast, images, labels)
    print(f"Accuracy: {before:.1%} as it is, {after:.1%} optimized")
    return before, after, fast


if __name__ == "__main__":
    main(budget=10)
