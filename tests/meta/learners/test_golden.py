"""The product's own models against what the DCN authors' program computed in float64."""

import numpy as np
import pytest
import torch

import dcn_kernels as dk
from dcn_meta.models import LearnerSpec, build_learner

pytestmark = pytest.mark.usefixtures("together")

SPECS = {
    "sinusoid": LearnerSpec("dcn", "sinusoid", (1,), 1, inner_steps=2, inner_lr=0.001, transductive=True),
    "dcn4": LearnerSpec("dcn", "conv4", (1, 28, 28), 5, inner_decay=0.4, rates="learned", transductive=True),
}


def translate(model, golden, prefix):
    """The golden tensors under `prefix`, by the names of the learner's parameters."""
    g = {key.removeprefix(prefix): value for key, value in golden.items() if key.startswith(prefix)}
    first, second, last = ("net.2", "net.4", "net.6") if model == "sinusoid" else ("net.0", "net.2", "net.5")
    named = {
        f"{first}.decoder.glt": g["glt"],
        f"{first}.decoder.capsules.{g['capsule'].shape[0]}x{g['capsule'].shape[1]}": g["capsule"],
    }
    for index, layer in enumerate((first, second)):
        named[f"{layer}.latent"] = g["latent"].chunk(2)[index]
        named[f"{layer}.gain"], named[f"{layer}.shift"] = g[f"theta{index}.weight"], g[f"theta{index}.bias"]
    modules = {f"{first}.decoder.hidden_": "hidden", f"{first}.decoder.heads_": "heads", f"{last}.": "out"}
    if model == "sinusoid":
        modules["net.0."] = "in"
    else:
        for index in range(2):
            modules |= {f"embedding.{index}.norm.": f"embed{index}", f"net.{2 * index + 1}.": f"norm{index}"}
            named[f"embedding.{index}.conv.weight"] = g[f"embed{index}.conv"]
        for name in ("lr", "decay"):
            codes = g[f"latent_{name}"].flatten()
            named[f"rule.{name}"] = torch.cat((codes[:9], g[name][:2], codes[9:], g[name][2:]))
    return named | {
        ours + part: g[f"{theirs}.{part}"] for ours, theirs in modules.items() for part in ("weight", "bias")
    }


def load(shared, model):
    golden = {key: torch.from_numpy(value) for key, value in np.load(shared / "golden" / f"{model}.npz").items()}
    learner, values = build_learner(SPECS[model]).double(), translate(model, golden, "param/")
    assert set(values) == set(dict(learner.named_parameters()))
    learner.load_state_dict(values, strict=False)
    return learner, golden


def assert_close(actual, expected, name=""):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9, msg=lambda message: f"{name}: {message}")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("model", SPECS)
def test_loss_outputs_and_meta_gradients(shared, model, backend):
    learner, golden = load(shared, model)
    episodes = [golden[key] for key in ("support_x", "support_y", "query_x", "query_y")]
    with dk.use_backend(backend):
        assert_close(learner(*episodes[:3]), golden["output"])
        loss = learner.meta_loss(*episodes)
    assert_close(loss, golden["loss"])
    loss.backward()
    for name, expected in translate(model, golden, "grad/").items():
        assert_close(learner.get_parameter(name).grad, expected, name)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_evaluation_with_running_moments(shared, backend):
    learner, golden = load(shared, "sinusoid")
    learner.moments.copy_(golden["eval/running"].flip(1))
    with dk.use_backend(backend):
        state = learner.eval().adapt(golden["support_x"], golden["support_y"], steps=int(golden["eval/steps"]))
        assert_close(learner.predict(state, golden["query_x"]), golden["eval/output"])


@pytest.mark.parametrize(("model", "count"), [("sinusoid", 2020), ("dcn4", 76553)])
def test_parameter_count(model, count):
    assert sum(parameter.numel() for parameter in build_learner(SPECS[model]).parameters()) == count
