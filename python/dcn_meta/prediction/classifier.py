"""From a picture to the probabilities of named classes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dcn_meta.data import Preprocess, Support, load_images
from dcn_meta.data.episodes import Device
from dcn_meta.data.files import PathLike
from dcn_meta.learners import Learner
from dcn_meta.prediction.adaptation import adapt
from dcn_meta.prediction.known import Known
from dcn_meta.prediction.ridge import Ridge

_BATCH = 32


class Classifier(nn.Module):
    """From inputs `[N, ...]` to probabilities `[N, classes]`, and whether each is of a known class `[N]`.

    Args:
        support: The examples, as `dcn_meta.data.support.stored_support` gives them.
        preprocess: How they were read.
        learner: A trained learner in evaluation mode. With a backbone it may be None, for a linear classifier.
        device: Where it runs.
    """

    def __init__(
        self, support: Support, preprocess: Preprocess, learner: Learner | None = None, device: Device = "cpu"
    ) -> None:
        super().__init__()
        self.names, self.preprocess = support.names, preprocess
        labels = support.y.to(device)
        self.head: nn.Module
        with torch.no_grad():
            if learner is not None:
                self.head, features = adapt(learner, support.x, labels, lambda x: preprocess.finish(x.to(device)))
            elif preprocess.backbone:
                self.head = Ridge(support.x.to(device), labels)
            else:
                raise ValueError("a classifier of pixels needs a trained learner")
            if learner is not None and not features.isfinite().all():
                raise FloatingPointError("adapting to the support images diverged: the outputs are not finite")
            # Meta-training discards what does not tell its own classes apart, so a backbone knows more of strangers.
            self.known = Known(support.x.to(device) if preprocess.backbone else features, labels)
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = (self.head(x), x) if isinstance(self.head, Ridge) else self.head(x)
        return logits.softmax(-1), self.known(x if self.preprocess.backbone else features)

    def classify(self, paths: Sequence[PathLike]) -> tuple[Tensor, Tensor]:
        """The same, of image files."""
        device = self.known.means.device
        batches = (paths[start : start + _BATCH] for start in range(0, max(1, len(paths)), _BATCH))
        answers = [self(load_images(batch, self.preprocess, device)) for batch in batches]
        probabilities, known = map(torch.cat, zip(*answers, strict=True))
        if not probabilities.isfinite().all():
            raise FloatingPointError("adapting to the support images diverged: the outputs are not finite")
        return probabilities, known
