"""From a `LearnerSpec` to a learner."""

from __future__ import annotations

from dcn_meta.learners import DCN, MAML, Learner
from dcn_meta.learners.inner_loop import InnerOptions
from dcn_meta.models import convnet, sinusoid
from dcn_meta.models.spec import LearnerSpec


def build_learner(spec: LearnerSpec) -> Learner:
    """A newly initialised learner."""
    options = InnerOptions(
        eval_steps=spec.eval_steps,
        decay=spec.inner_decay,
        rates=spec.rates,
        clip=spec.inner_clip,
        first_order=spec.first_order,
        transductive=spec.transductive,
    )
    match spec.method, spec.network:
        case "dcn", "sinusoid":
            return DCN(sinusoid.dcn_regressor(spec.choice), spec.inner_steps, spec.inner_lr, **options)
        case "maml", "sinusoid":
            return MAML(sinusoid.plain_regressor(), spec.inner_steps, spec.inner_lr, **options)
        case "dcn", "conv4":
            options["embedding"] = convnet.embedding4(spec.input_shape[0])
            return DCN(convnet.dcn_classifier(spec.outputs, spec.choice), spec.inner_steps, spec.inner_lr, **options)
    raise ValueError(f"method {spec.method} has no {spec.network} network")
