"""From a `LearnerSpec` to a learner."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import nn

from dcn_kernels.nn import BatchNorm, DCNLayer
from dcn_meta.learners import DCN, LEO, MAML, Learner, LGMNet, MatchingNet, ProtoNet
from dcn_meta.learners.inner_loop import InnerOptions
from dcn_meta.models import convnet, densenet, lgm_convnet, mlp, sinusoid
from dcn_meta.models.spec import NETWORKS, LearnerSpec

_COSINE_TEMPERATURE = 0.1


def build_learner(spec: LearnerSpec) -> Learner:
    """A newly initialised learner."""
    if spec.method not in NETWORKS:
        raise ValueError(f"the method must be one of {', '.join(NETWORKS)}, not {spec.method!r}")
    if spec.network not in NETWORKS[spec.method]:
        raise ValueError(f"method {spec.method} has no {spec.network} network, only {', '.join(NETWORKS[spec.method])}")
    if not isinstance(spec.outputs, int) or spec.outputs < 1:
        raise ValueError(f"outputs must be a positive int, got {spec.outputs!r}")
    if spec.network == "sinusoid" and (*spec.input_shape, spec.outputs) != (1, 1):
        raise ValueError("the sinusoid network has one input and one output; try mlp")
    return _BUILDERS[spec.method](spec)


def _inner_options(spec: LearnerSpec) -> InnerOptions:
    return InnerOptions(
        embedding=_embedding(spec),
        eval_steps=spec.eval_steps,
        decay=spec.inner_decay,
        rates=spec.rates,
        clip=spec.inner_clip,
        first_order=spec.first_order,
        transductive=spec.transductive,
    )


def _embedding(spec: LearnerSpec) -> nn.Module | None:
    """What an inner loop leaves unadapted."""
    if spec.network == "mlp":
        return mlp.embedding(mlp.vector_size(spec.input_shape))
    if spec.network == "densenet":
        return densenet.embedding(spec.input_shape)
    if spec.network == "sinusoid" or spec.method == "maml":
        return None
    return convnet.embedding(spec.network, spec.input_shape)


def _last(net: nn.Module, kind: type) -> str:
    """The name of the last layer of a kind."""
    return [name for name, module in net.named_modules() if isinstance(module, kind)][-1]


def _dcn(spec: LearnerSpec) -> Learner:
    options = _inner_options(spec)
    match spec.network:
        case "sinusoid":
            net = sinusoid.dcn_regressor(spec.choice)
        case "mlp":
            net = mlp.dcn_classifier(spec.input_shape[0], spec.outputs, spec.choice)
        case "densenet":
            net = densenet.classifier(spec.outputs, spec.choice)
        case _:
            net = convnet.dcn_classifier(spec.input_shape, spec.outputs, spec.choice)
    if spec.last_latent_lr is not None:
        options["own_lr"] = {f"{_last(net, DCNLayer)}.latent": spec.last_latent_lr}
    return DCN(net, spec.inner_steps, spec.inner_lr, **options)


def _maml(spec: LearnerSpec) -> Learner:
    options = _inner_options(spec)
    match spec.network:
        case "sinusoid":
            net = sinusoid.plain_regressor()
        case "mlp":
            net = mlp.plain_classifier(spec.input_shape[0], spec.outputs)
        case _:
            net = convnet.plain_classifier(spec.input_shape, spec.outputs)
            if spec.last_conv_lr is not None:
                options["own_lr"] = {f"{_last(net, nn.Conv2d)}.weight": spec.last_conv_lr}
    return MAML(net, spec.inner_steps, spec.inner_lr, **options)


def _leo(spec: LearnerSpec) -> Learner:
    options = _inner_options(spec)
    if spec.network == "mlp":
        net, encoder = mlp.leo_classifier(spec.input_shape[0], spec.outputs), mlp.leo_encoder
    else:
        net, encoder = convnet.leo_classifier(spec.input_shape, spec.outputs), convnet.leo_encoder
    return LEO(net, [encoder(), encoder()], spec.inner_steps, spec.inner_lr, **options)


def _lgm(spec: LearnerSpec) -> Learner:
    if not 0 < spec.norm_momentum <= 1:
        raise ValueError(f"norm_momentum must be above 0 and at most 1, got {spec.norm_momentum}")
    norm = partial(BatchNorm, per_task=not spec.intertask_norm, eps=1e-3, momentum=spec.norm_momentum)
    if spec.network == "mlp":
        size = mlp.vector_size(spec.input_shape)
        embedding, net, encoder = mlp.lgm_embedding(size, norm), mlp.lgm_target(size), mlp.lgm_encoder(size, norm)
    else:
        embedding, net = lgm_convnet.embedding(spec.input_shape, norm), lgm_convnet.target()
        encoder = lgm_convnet.encoder(norm)
    return LGMNet(
        net,
        encoder if spec.context_encoder else None,
        spec.outputs,
        embedding=embedding,
        weight_samples=spec.weight_samples,
        temperature=_COSINE_TEMPERATURE if spec.learned_temperature else 1.0,
        learn_temperature=spec.learned_temperature,
        transductive=spec.transductive,
    )


def _baseline(learner: type[ProtoNet | MatchingNet], spec: LearnerSpec) -> Learner:
    if spec.network == "mlp":
        size = mlp.vector_size(spec.input_shape)
        net, distance = mlp.metric(size), 0.2 if mlp.is_pretrained(size) else 1.0
    else:
        net, size = convnet.four_conv(spec.input_shape, per_task=False)
        distance = size / 16  # squared distances grow with the number of features
    start = distance if learner is ProtoNet else _COSINE_TEMPERATURE
    learned = spec.learned_temperature
    return learner(net, spec.outputs, temperature=start if learned else 1.0, learn_temperature=learned)


_BUILDERS: dict[str, Callable[[LearnerSpec], Learner]] = {
    "dcn": _dcn,
    "maml": _maml,
    "leo": _leo,
    "lgm": _lgm,
    "proto": partial(_baseline, ProtoNet),
    "matching": partial(_baseline, MatchingNet),
}
