import itertools
import json
from dataclasses import replace

import pytest

from dcn_meta.models import NETWORKS, build_learner
from dcn_meta.training.plan import Plan
from dcn_meta.training.recipes import resolve
from dcn_meta.training.settings_file import read_values, to_text


@pytest.mark.parametrize("name", ["omniglot", "miniimagenet", "folder", "spirals"])
def test_every_recipe_names_a_network_of_its_method_and_survives_its_file(name, tmp_path):
    for method, recipe in itertools.product(NETWORKS, ("default", "paper")):
        settings = resolve({"data.name": name, "learner.method": method, "recipe": recipe})
        assert settings.learner.network in NETWORKS[method]
        (tmp_path / "file").write_text(to_text(settings))
        assert resolve(read_values(tmp_path / "file")) == settings
        if recipe == "default":
            assert not settings.values().get("learner.transductive")
            assert not settings.data.turn_test


@pytest.mark.parametrize(
    ("name", "method", "shape", "outputs", "count"),
    [
        ("sinusoid", "dcn", (1,), 1, 2020),
        ("sinusoid", "maml", (1,), 1, 3116),
        ("omniglot", "dcn", (1, 28, 28), 5, 76_553),
        ("miniimagenet", "lgm", (3, 84, 84), 5, 2_661_376),
    ],
)
def test_the_paper_recipe_has_the_published_size(name, method, shape, outputs, count):
    spec = resolve({"data.name": name, "learner.method": method, "recipe": "paper"}).learner
    assert (
        sum(p.numel() for p in build_learner(replace(spec, input_shape=shape, outputs=outputs)).parameters()) == count
    )


def test_recipes_follow_the_users_choices():
    evaluation = [resolve({"data.name": "sinusoid", "data.shots": k}).learner.eval_steps for k in (5, 10, 20)]
    assert evaluation == [10, 20, 30]
    paper = {"data.name": "omniglot", "recipe": "paper"}
    assert [resolve(paper | more).tasks for more in ({}, {"data.ways": 20}, {"data.ways": 20, "tasks": 3})] == [
        32,
        16,
        3,
    ]
    assert (resolve(paper).data.split, resolve(paper).learner.transductive) == ("random", True)
    assert resolve({"data.name": "folder", "data.backbone": "any"}).learner.network == "mlp"


def test_training_tasks_are_made_harder_only_where_the_user_left_them_open():
    def trained_on(**chosen):
        chosen = {f"data.{name}": value for name, value in chosen.items()}
        data = resolve({"data.name": "omniglot", "learner.method": "proto", **chosen}).data
        return data.train_ways, data.train_queries

    assert trained_on() == (60, 2)
    assert trained_on(shots=5) == (20, None)
    assert trained_on(ways=100, queries=7) == (None, None)
    assert trained_on(within_alphabet=True) == (None, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(encoding, tmp_path):
    text = '{\r\n\t"data": {"name": "folder", "path": "Äpfel"},\r\n\t"optimizer.lr": 1e-2\r\n}'
    (tmp_path / "file").write_bytes(text.encode(encoding))
    settings = resolve(read_values(tmp_path / "file"))
    assert (settings.data.path, settings.optimizer.lr) == ("Äpfel", 0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"steps":\n}', "line 2"),
        ('{"steps": 1, "steps": 2}', "'steps' is given twice"),
        ("[]", "one JSON object"),
        ('{"format": 4}', "format 4"),
        ('{"lr": 1}', "did you mean optimizer.lr"),
        ('{"optimizer": {"lr": "0,01"}}', 'optimizer.lr should be a valid number, not "0,01"'),
        ('{"optimizer": {"lr": NaN}}', "optimizer.lr should be"),
        ('{"optimizer": 3}', "no setting 'optimizer'"),
        ('{"steps": true}', "steps should be a valid integer"),
        (json.dumps({"data": {"ways": [5]}}), "data.ways should be a valid integer"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=message):
        resolve({"data.name": "sinusoid", **read_values(tmp_path / "file")})


@pytest.mark.parametrize("steps", [20, 500, 60_000])
def test_validation_is_a_small_part_of_a_run(steps):
    settings = resolve({"data.name": "omniglot", "steps": steps})
    plan = Plan.of(settings)
    assert max(plan.snapshots) == steps
    assert len(plan.snapshots) * plan.val_episodes <= 0.2 * steps * settings.tasks


def test_the_papers_snapshots_end_its_cosine_cycles():
    plan = Plan.of(resolve({"data.name": "miniimagenet", "recipe": "paper"}))
    assert plan.snapshots == set(range(2000, 40_001, 2000))


@pytest.mark.parametrize(
    ("stored", "method", "expected"),
    [
        ({"format": 2, "learner": {"method": "dcn", "last_latent_lr": 9, "last_conv_lr": 2}}, None, 9),
        ({"format": 2, "learner": {"method": "maml", "last_latent_lr": 9, "last_conv_lr": 2}}, None, 2),
        ({"format": 2, "learner": {"method": "dcn", "last_latent_lr": 9, "last_conv_lr": None}}, "maml", None),
        ({"format": 1, "learner": {"method": "dcn", "last_latent_lr": 9}}, None, 9),
        ({"format": 1, "learner": {"method": "maml"}}, None, None),
        ({"learner.last_conv_lr": 2}, "maml", 2),
        ({"learner.last_conv_lr": 2}, "dcn", 15),
        ({"learner.last_lr": 3}, "dcn", 3),
    ],
)
def test_either_old_setting_becomes_last_lr(stored, method, expected, tmp_path):
    (tmp_path / "file").write_text(json.dumps(stored))
    chosen = {"data.name": "omniglot"} | ({"learner.method": method} if method else {})
    assert resolve(read_values(tmp_path / "file", method) | chosen).learner.last_lr == expected


def test_a_run_stores_only_its_own_methods_settings():
    settings = resolve({"data.name": "blobs", "learner.method": "proto", "learner.inner_steps": 3})
    stored = json.loads(to_text(settings))["learner"]
    assert stored == {"method": "proto", "network": "mlp", "learned_temperature": True}
