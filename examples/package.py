"""Builds `scorer.pt2` in the current folder, and saves some of eager's answers beside it."""

import torch

import inductor_safe


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(37, 19)

    def forward(self, x):
        return (self.linear(x).relu() * 3 + 1).softmax(-1).cumsum(-1)


model, x = Scorer().eval(), torch.randn(8, 37)
exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
inductor_safe.aoti_compile_and_package(exported, package_path="scorer.pt2")

with torch.no_grad():
    answers = [(x, model(x)) for x in (torch.randn(n, 37) for n in (1, 8, 301))]
    score = float(model(torch.arange(74.0).view(2, 37) / 64)[1, 3])
torch.save(answers, "answers.pt")
package = inductor_safe.aoti_load_package("scorer.pt2")
print("scorer.pt2 has eager's bits:", all(torch.equal(package(x), y) for x, y in answers))
print("a score to compare with the C++ program's in docs/deployment.md:", score.hex())
