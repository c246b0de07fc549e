"""What must hold for every learner."""

import copy

import pytest
import torch

import dcn_kernels as dk
from dcn_meta.data import Synthetic
from dcn_meta.models import LearnerSpec, build_learner
from support.learners import INNER_LOOP, METHODS, WAYS, jittered, random_episodes, small_spec, trained_accuracy
from support.peak_bytes import PeakBytes

SPECS = {
    **{method: small_spec(method, rates="log") for method in METHODS},
    **{f"{method}-points": small_spec(method, "mlp") for method in METHODS},
    **{f"{method}-features": small_spec(method, "mlp", (70,)) for method in METHODS},
    "dcn-no-choice": small_spec("dcn", choice=False),
    "lgm-no-encoder": small_spec("lgm", "mlp", context_encoder=False),
    "lgm-per-task": small_spec("lgm", intertask_norm=False),
    "lgm-per-task-features": small_spec("lgm", "mlp", (70,), intertask_norm=False),
    "lgm-samples": small_spec("lgm", "mlp", weight_samples=2),
}
every_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


@every_spec
def test_evaluation_keeps_tasks_and_queries_apart_and_changes_nothing(spec, together):
    learner, (x, y, queries, _) = jittered(spec).eval(), random_episodes(spec)
    before = copy.deepcopy(learner.state_dict())
    state = learner.adapt(x, y)
    together = learner.predict(state, queries)
    assert together.shape == (2, 3, WAYS)
    assert not together.requires_grad
    assert_close(learner.predict(state, queries[:, 1:2]), together[:, 1:2])
    assert_close(learner.predict(state, queries.flip(1)), together.flip(1))
    with torch.no_grad():
        assert_close(learner(x[:1], y[:1], queries[:1]), together[:1])
    with torch.inference_mode():
        assert_close(learner(x[1:].clone(), y[1:].clone(), queries[1:].clone()), together[1:])
    assert all(torch.equal(value, before[name]) for name, value in learner.state_dict().items())


@pytest.mark.parametrize("method", [*INNER_LOOP, "lgm"])
def test_transductive_queries_depend_on_each_other(method):
    spec = small_spec(method, transductive=True, intertask_norm=False)
    learner, (x, y, queries, _) = build_learner(spec).eval(), random_episodes(spec, dtype=torch.float32)
    assert not torch.allclose(learner(x, y, queries[:, :2]), learner(x, y, queries)[:, :2], atol=1e-4)


@pytest.mark.parametrize(
    "spec",
    [
        *(small_spec(method, "mlp", shape) for method in METHODS for shape in ((2,), (70,))),
        *(small_spec(method, "mlp", first_order=True, rates="learned", inner_decay=0.1) for method in INNER_LOOP),
        *(small_spec(method, "conv6", (3, 16, 16), first_order=True) for method in ("dcn", "leo")),
    ],
    ids=lambda spec: f"{spec.method}-{spec.network}-{spec.input_shape}-{getattr(spec, 'first_order', False)}",
)
def test_every_parameter_gets_a_finite_gradient(spec):
    learner = jittered(spec)
    learner.meta_loss(*random_episodes(spec)).backward()
    for name, parameter in learner.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name


@pytest.mark.parametrize("method", METHODS)
def test_meta_gradient_is_the_slope_of_the_loss(method):
    spec = small_spec(method, "mlp", inner_steps=2, rates="log")
    learner, episodes = jittered(spec), random_episodes(spec)
    learner.drift_weight = 0  # LEO's drift holds the adapted codes constant, so its gradient is not a slope
    direction = [torch.randn_like(parameter) for parameter in learner.parameters()]

    def loss_after(distance):
        with torch.no_grad():
            torch._foreach_add_(list(learner.parameters()), direction, alpha=distance)
        torch.manual_seed(1)
        return learner.meta_loss(*episodes)

    gradients = torch.autograd.grad(loss_after(0), list(learner.parameters()))
    slope = sum((gradient * step).sum() for gradient, step in zip(gradients, direction, strict=True))
    torch.testing.assert_close(slope, (loss_after(1e-9) - loss_after(-2e-9)) / 2e-9, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_blank_images_give_finite_gradients(method):
    spec = small_spec(method)
    learner, (x, y, queries, targets) = build_learner(spec), random_episodes(spec, dtype=torch.float32)
    learner.meta_loss(x * 0, y, queries * 0, targets).backward()
    assert all(parameter.grad.isfinite().all() for parameter in learner.parameters())


@pytest.mark.parametrize("method", METHODS)
def test_autocast(method):
    spec = small_spec(method, "mlp")
    learner = build_learner(spec)
    with torch.autocast("cpu", torch.bfloat16):
        loss = learner.meta_loss(*random_episodes(spec, dtype=torch.float32))
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in learner.parameters())


@pytest.mark.parametrize("network", ["conv4", "mlp"])
@pytest.mark.parametrize("method", METHODS)
def test_a_training_step_reads_no_value_on_the_host(method, network):
    """Tensors on the meta device have shapes but no values."""
    spec = small_spec(method, network, rates="log", inner_clip=1.0)
    learner = build_learner(spec).to("meta")
    with dk.use_backend("reference"):
        learner.meta_loss(*(each.to("meta") for each in random_episodes(spec, dtype=torch.float32))).backward()
    assert all(parameter.grad.is_meta for parameter in learner.parameters())


@pytest.mark.parametrize("method", METHODS)
def test_a_copy_and_a_reload_are_the_same_learner(method):
    spec = small_spec(method, "mlp", rates="learned")
    learner, inputs = jittered(spec).eval(), random_episodes(spec)[:3]
    expected, copied, reloaded = learner(*inputs), copy.deepcopy(learner), build_learner(spec).double().eval()
    reloaded.load_state_dict(learner.state_dict())
    with torch.no_grad():
        torch._foreach_zero_(list(learner.parameters()))
    for other in (copied, reloaded):
        assert torch.equal(other(*inputs), expected)
        assert len(list(other.parameters())) == len(list(learner.parameters()))


@pytest.mark.parametrize("method", INNER_LOOP)
def test_memory_does_not_grow_with_evaluation_steps(method):
    spec = small_spec(method, "mlp")
    learner, (x, y, _, _) = build_learner(spec).eval(), random_episodes(spec, dtype=torch.float32)
    peaks = []
    for steps in (2, 100):
        with PeakBytes() as meter:
            learner.adapt(x, y, steps)
        peaks.append(meter.peak)
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("method", METHODS)
def test_a_briefly_trained_learner_is_well_above_chance_in_evaluation(method):
    spec = LearnerSpec(method, "mlp", (2,), 5, inner_steps=2)
    assert trained_accuracy(spec, Synthetic("blobs"), steps=30, shots=2) > 0.7


@pytest.mark.parametrize("method", METHODS)
def test_mismatched_inputs_are_named(method):
    spec = small_spec(method, "mlp")
    learner, (x, y, queries, _) = jittered(spec).eval(), random_episodes(spec)
    with pytest.raises(ValueError, match="support_y must start with"):
        learner.adapt(x, y[:, 1:])
    with pytest.raises(ValueError, match="query_x has 1 tasks"):
        learner(x, y, queries[:1])
