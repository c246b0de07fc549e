"""`learner.module` is one task's predictor, and needs nothing of ours once exported."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk
from dcn_meta import DCN, MAML, Ensemble, ProtoNet
from support.learners import METHODS, jittered, random_episodes, small_spec
from support.networks import Custom, Residual, episodes
from support.plain_loop import assert_close
from support.runs import TinyLearner

SPECS = {
    **{method: small_spec(method) for method in METHODS},
    **{f"{method}-features": small_spec(method, "mlp", (70,)) for method in METHODS},
    "dcn-transductive": small_spec("dcn", transductive=True),
    "dcn-no-steps": small_spec("dcn", "mlp", eval_steps=0),
    "lgm-samples": small_spec("lgm", intertask_norm=False, weight_samples=2),
}


def assert_is_predict(learner, x, y, queries, *_):
    state = learner.eval().adapt(x, y)
    module, expected = learner.module(state, 1), learner.predict(state, queries)[1]
    assert_close(module(queries[1]), expected)
    assert not any(each.training for each in module.modules())
    ours = {each.untyped_storage().data_ptr() for each in learner.state_dict().values()}
    assert ours.isdisjoint(each.untyped_storage().data_ptr() for each in module.state_dict().values())
    program = torch.export.export(module, (torch.randn_like(queries[1]),))
    assert "dcn_kernels" not in program.graph_module.code
    assert_close(program.module()(queries[1]), expected)
    return module


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_every_method(spec):
    module = assert_is_predict(jittered(spec), *random_episodes(spec))
    assert not any(isinstance(each, dk.nn.DCNLayer | dk.nn.GeneratedLayer) for each in module.modules())


def test_an_ensemble_and_a_learner_of_ones_own():
    spec = small_spec("proto", "mlp")
    assert_is_predict(Ensemble([jittered(spec), jittered(spec)]), *random_episodes(spec))
    learner, (x, y, queries, _) = TinyLearner(spec).eval(), random_episodes(spec, dtype=torch.float32)
    torch.testing.assert_close(learner.module(learner.adapt(x, y), 1)(queries[1]), learner(x, y, queries)[1])


@pytest.mark.parametrize("method", [MAML, DCN])
def test_it_is_the_users_own_class(method):
    net = Residual() if method is MAML else dk.nn.to_dcn(Residual(), ["blocks.*.conv2", "project"])
    module = assert_is_predict(method(net.double(), 2, 0.05), *episodes(2, 8, 8))
    assert type(module) is Residual
    assert module.tied.weight is module.twice.weight
    Residual().double().load_state_dict(module.state_dict())


@pytest.mark.parametrize("method", [MAML, ProtoNet])
@pytest.mark.parametrize(
    "run",
    [lambda m, x: m.norm(m.norm(m.layer(x)).sin()), lambda m, x: fn.batch_norm(m.layer(x), None, None, training=True)],
    ids=["called twice", "the function"],
)
def test_each_call_of_a_norm_keeps_its_statistics(method, run):
    net = Custom(run, layer=nn.Linear(4, 3), norm=nn.BatchNorm1d(3, track_running_stats=method is MAML)).double()
    x, _, queries, _ = episodes(4)
    assert_is_predict(method(net), x, torch.arange(3).repeat(2, 2), queries)


def test_an_exported_file_runs_without_this_package_on_any_number_of_queries(tmp_path):
    spec = small_spec("dcn")
    learner, (x, y, queries, _) = jittered(spec).eval(), random_episodes(spec, queries=5)
    state = learner.adapt(x, y)
    shapes = torch.export.ShapesCollection()
    shapes[example := queries[0, :3].clone()] = {0: torch.export.Dim.DYNAMIC}
    torch.export.save(
        torch.export.export(learner.module(state, 0), (example,), dynamic_shapes=shapes), tmp_path / "m.pt2"
    )
    torch.save((queries[0], learner.predict(state, queries)[0]), tmp_path / "case.pt")
    code = (
        "import sys, torch\n"
        "sys.modules['dcn_kernels'] = sys.modules['dcn_meta'] = None\n"
        "x, y = torch.load('case.pt')\n"
        "torch.testing.assert_close(torch.export.load('m.pt2').module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_task_that_the_state_lacks():
    learner = MAML(nn.Linear(4, 3).double())
    with pytest.raises(IndexError, match="has 2 tasks"):
        learner.module(learner.adapt(*episodes(4)[:2]), 2)
