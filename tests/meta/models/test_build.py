import copy
from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as fn

from dcn_meta.models import NETWORKS, LearnerSpec, build_learner
from support.learners import random_episodes

OMNIGLOT, PHOTO = (1, 28, 28), (3, 84, 84)
RATES = {"rates": "learned", "inner_decay": 0.4}
LEAST_SIDE = {
    **dict.fromkeys([("dcn", "conv4"), ("leo", "conv4"), ("lgm", "conv4")], 8),
    **dict.fromkeys([("dcn", "conv6"), ("leo", "conv6")], 12),
    **dict.fromkeys([("maml", "conv4"), ("proto", "conv4"), ("matching", "conv4")], 16),
    ("dcn", "densenet"): 20,
}


@pytest.mark.parametrize(
    ("spec", "count"),
    [
        (LearnerSpec("dcn", "conv4", OMNIGLOT, 5, **RATES), 76_553),
        (LearnerSpec("dcn", "conv4", OMNIGLOT, 5, choice=False, **RATES), 58_874),
        (LearnerSpec("dcn", "conv6", OMNIGLOT, 5, **RATES), 150_537),
        (LearnerSpec("dcn", "densenet", PHOTO, 5, **RATES), 4_081_213),
        (LearnerSpec("leo", "conv4", OMNIGLOT, 5, **RATES), 5_125_525),
        (LearnerSpec("leo", "conv6", OMNIGLOT, 5, **RATES), 5_199_509),
        (LearnerSpec("lgm", "conv4", PHOTO, 5, learned_temperature=False), 2_661_376),
        (LearnerSpec("lgm", "conv4", OMNIGLOT, 5, learned_temperature=False), 2_660_224),
        (LearnerSpec("maml", "conv4", OMNIGLOT, 5), 112_005),
        (LearnerSpec("maml", "sinusoid", (1,), 1), 3_116),
        (LearnerSpec("proto", "conv4", OMNIGLOT, 5, learned_temperature=False), 111_680),
        (LearnerSpec("matching", "conv4", OMNIGLOT, 5, learned_temperature=False), 111_680),
    ],
)
def test_parameter_count(spec, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build_learner(spec).parameters()) == count


@pytest.mark.parametrize(("method", "network"), LEAST_SIDE)
def test_image_sizes(method, network):
    least = LEAST_SIDE[method, network]
    for shape in ((1, least, least), (3, least + 1, 53)):
        spec = LearnerSpec(method, network, shape, 2)
        output = build_learner(spec).eval()(*random_episodes(spec, 1, 2, 1, torch.float32)[:3])
        assert output.shape == (1, 1, 2)
        assert output.isfinite().all()
    for sides in ((least - 1, 84), (84, 1025)):
        with pytest.raises(ValueError, match=f"images of {least} to 1024 pixels a side, not {sides[0]}x{sides[1]}$"):
            build_learner(LearnerSpec(method, network, (3, *sides), 5))


@pytest.mark.parametrize("method", ["dcn", "leo"])
def test_the_far_corner_of_a_large_image_counts(method):
    spec = LearnerSpec(method, "conv4", PHOTO, 2)
    learner, (x, y, query, _) = build_learner(spec).eval(), random_episodes(spec, 1, 2, 1, torch.float32)
    state, changed = learner.adapt(x, y), query.clone()
    changed[..., -8:, -8:] += 5
    assert not torch.allclose(learner.predict(state, query), learner.predict(state, changed), atol=1e-3)


@pytest.mark.parametrize("method", NETWORKS)
def test_untrained_learners_already_classify_pretrained_features(method):
    labels = torch.arange(5).expand(8, 5)
    centres = torch.randn(8, 5, 512)
    support, queries = (centres + torch.randn(8, 5, 512) for _ in range(2))
    output = build_learner(LearnerSpec(method, "mlp", (512,), 5)).eval()(support, labels, queries)
    assert torch.equal(output.argmax(2), labels)


def test_protonet_starts_from_the_directions_of_pretrained_features():
    x = torch.randn(4, 512)
    torch.testing.assert_close(build_learner(LearnerSpec("proto", "mlp", (512,), 5)).eval().net(x), fn.normalize(x))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (LearnerSpec("proto", "sinusoid", (1,), 1), "no sinusoid network, only conv4, mlp"),
        (LearnerSpec("dcn", "sinusoid", (2,), 5), "one input and one output"),
        (LearnerSpec("dcn", "conv4", (512,), 5), "takes images"),
        (LearnerSpec("lgm", "mlp", OMNIGLOT, 5), "takes vectors"),
        (LearnerSpec("maml", "mlp", (2,), 0), "outputs"),
        (LearnerSpec("lgm", "mlp", (2,), 5, norm_momentum=0), "norm_momentum"),
    ],
)
def test_what_cannot_be_built_is_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        build_learner(spec)


@pytest.mark.parametrize(("method", "name"), [("dcn", "2.latent"), ("maml", "3.conv.weight")])
def test_the_last_convolution_may_have_its_own_rate(method, name):
    learner = build_learner(LearnerSpec(method, "conv4", OMNIGLOT, 5, inner_lr=0.1, last_lr=7.0))
    rates = dict.fromkeys(learner.rule.shapes, learner.lr) | learner.rule.own_lr
    assert rates.pop(name) == 7
    assert set(rates.values()) == {0.1}


def test_a_spec_holds_its_own_methods_options_and_ignores_the_others():
    spec = LearnerSpec("proto", "mlp", (2,), 5, inner_steps=3, learned_temperature=False)
    assert asdict(spec.config) == {"learned_temperature": False}
    assert spec == LearnerSpec("proto", "mlp", (2,), 5, learned_temperature=False) == copy.deepcopy(spec)
    changed = replace(spec, method="lgm", weight_samples=2)
    assert (changed.learned_temperature, changed.weight_samples) == (False, 2)
    with pytest.raises(TypeError, match=r"no option 'last_conv_lr'; maml has .*last_lr"):
        LearnerSpec("maml", "mlp", (2,), 5, last_conv_lr=1.0)
    with pytest.raises(ValueError, match="must be one of dcn, maml"):
        LearnerSpec("reptile", "conv4", OMNIGLOT, 5)
