"""Meta-learning on the features of an embedding that trains as an ordinary classifier."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels import tasks
from dcn_kernels.tasks.standalone import standalone
from dcn_meta.learners.base import Learner
from dcn_meta.learners.inputs import Tasks, check_inputs
from dcn_meta.learners.network import in_a_row

_LABEL_SMOOTHING = 0.1


class OnFeatures(Learner[Any]):
    """Runs `learner` on the features of an embedding, which meanwhile learns to tell all the training classes apart.

    Tasks of a few classes teach an image network slowly, so the embedding does better without their gradient.

    Args:
        embedding: From inputs `[N, ...]` to features `[N, features]`. Its batch norms are those of ordinary training.
        learner: Any learner that classifies such features.
        features: Their number.
        classes: The number of training classes.
    """

    def __init__(self, embedding: nn.Module, learner: Learner, features: int, classes: int) -> None:
        super().__init__(learner.loss)
        self.embedding, self.learner, self.classifier = embedding, learner, nn.Linear(features, classes)
        self.any_ways = learner.any_ways  # type: ignore[misc]

    @property
    def replay(self) -> bool:
        """That of `learner`."""
        return getattr(self.learner, "replay", True)

    @replay.setter
    def replay(self, value: bool) -> None:
        self.learner.replay = value  # type: ignore[assignment]

    def adapt(self, support_x: Tasks, support_y: Tasks) -> Any:
        return self.learner.adapt(self._embed(check_inputs("support_x", support_x)[0]), support_y)

    def predict(self, state: Any, query_x: Tasks) -> Tasks:
        return self.learner.predict(state, self._embed(check_inputs("query_x", query_x)[0]))

    def forward(self, support_x: Tasks, support_y: Tasks, query_x: Tasks) -> Tasks:
        """One call of the learner, which it can replay."""
        support = self._embed(check_inputs("support_x", support_x)[0])
        return self.learner(support, support_y, self._embed(check_inputs("query_x", query_x)[0]))

    def meta_loss(
        self, support_x: Tasks, support_y: Tasks, query_x: Tasks, query_y: Tasks, classes: Tensor | None = None
    ) -> Tensor:
        """The learner's loss, plus the classifier's given the class behind each label `[T, ways]`.

        Without `classes`, the learner's loss trains the embedding.
        """
        if classes is None:
            return super().meta_loss(support_x, support_y, query_x, query_y)
        features = self._embed(torch.cat((support_x, query_x), 1))
        targets = classes.gather(1, torch.cat((support_y, query_y), 1))
        logits = tasks.run(self.classifier, {}, features).flatten(0, 1)
        support, queries = features.detach().split((support_x.shape[1], query_x.shape[1]), 1)
        loss = self.learner.meta_loss(support, support_y, queries, query_y)
        return loss + fn.cross_entropy(logits, targets.flatten(), label_smoothing=_LABEL_SMOOTHING)

    def penalty(self, state: Any) -> Tensor | None:
        return self.learner.penalty(state)

    def rate_parameters(self) -> list[nn.Parameter]:
        return self.learner.rate_parameters()

    def module(self, state: Any, task: int = 0) -> nn.Module:
        return in_a_row(self.embedder(), self.learner.module(state, task))

    def embedder(self) -> nn.Module:
        """A copy of the embedding, as it is in evaluation."""
        return standalone(self.embedding, {}, tasks.Norms(shared=True))

    def _embed(self, x: Tasks) -> Tasks:
        with torch.set_grad_enabled(self.training and torch.is_grad_enabled()):
            return tasks.run(self.embedding, {}, x, norms=tasks.Norms(shared=True))
