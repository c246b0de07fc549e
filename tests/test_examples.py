"""The examples run from end to end, and their meta-training helps on tasks that it has not seen."""

import importlib
import math
import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as fn
from PIL import Image

import dcn_meta

EXAMPLES = Path(__file__).parents[1] / "examples"
SCORE = re.compile(r"(\d+\.\d) ± \d+\.\d")


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def field():
    return importlib.import_module("neural_field")


@pytest.fixture
def lora():
    pytest.importorskip("peft")
    return importlib.import_module("lora")


def smooth_images(count):
    return fn.interpolate(torch.rand(count, 3, 2, 2), size=8, mode="bilinear")


def tiny_gpt2(words):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=words, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    config.initializer_range = 0.2
    return GPT2LMHeadModel(config)


@pytest.mark.slow
def test_a_meta_learned_field_beats_tuned_fine_tuning(field):
    net, images = field.Siren(3, width=16), smooth_images(8)
    best = field.tuned(net, field.STEPS, field.GRID, lambda learner: field.psnr(learner, images))
    baseline = field.psnr(dcn_meta.MAML(net, field.STEPS, **best), images).mean()
    learner = dcn_meta.MAML(net, **field.INNER)
    field.train(learner, (field.as_tasks(smooth_images(2)) for _ in range(60)), math.inf, 0.01, 0.1)
    assert field.psnr(learner, images).mean() > baseline + 3


def test_the_race_refuses_a_first_order_gradient(field, monkeypatch):
    maml = dcn_meta.MAML
    monkeypatch.setattr(dcn_meta, "MAML", lambda *args, **options: maml(*args, first_order=True, **options))
    with pytest.raises(RuntimeError, match="differs from plain PyTorch"):
        field.race(field.Siren(3, width=16), field.as_tasks(smooth_images(2)), 3, 0.5, fn.mse_loss, repeats=1)


def test_the_field_example_scores_and_draws_every_learner(field, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(field, "GRID", {"sgd": [1], "adam": [0.01]})
    for number, image in enumerate(smooth_images(30)):
        folder = tmp_path / "photos" / str(number // 2)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy()).save(folder / f"{number}.png")
    out = tmp_path / "field.png"
    field.main(["--data", str(tmp_path / "photos"), "--size", "8", "--seconds", "0.05", "--out", str(out)])
    assert len(SCORE.findall(capsys.readouterr().out)) == 4
    with Image.open(out) as picture:
        assert picture.size == (200 + 8 * 64, 5 * 64)


def test_no_word_is_in_two_categories():
    words = [word for line in (EXAMPLES / "categories.txt").read_text().splitlines()[1:] for word in line.split()[1:]]
    assert len(set(words)) == len(words) == 480


def test_meta_training_lora_helps_and_leaves_the_model_alone(lora):
    model, rng = tiny_gpt2(200), random.Random(0)
    with torch.no_grad():  # a category's words have similar embeddings, as after pretraining
        model.transformer.wte.weight.copy_((torch.randn(40, 1, 32) + 0.2 * torch.randn(40, 5, 32)).flatten(0, 1) / 5)
    words = torch.arange(200).view(40, 5, 1)
    net = lora.Answerer(model, [0, 5, 10, 15])
    frozen = {p: p.clone() for name, p in net.named_parameters() if "lora_" not in name}
    learner = dcn_meta.MAML(net, lora.STEPS, 0.05, rates="log")
    test = [lora.draw(words[30:], rng) for _ in range(5)]
    before = lora.accuracy(learner, test).mean()

    lora.train(learner, (lora.draw(words[:30], rng) for _ in range(30)), math.inf, 0.02, 0.0)
    assert lora.accuracy(learner, test).mean() > before + 20
    assert all(torch.equal(p, start) for p, start in frozen.items())


def test_the_lora_example_scores_every_learner(lora, tmp_path, capsys, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = sorted({"The", *lora.LETTERS, *(EXAMPLES / "categories.txt").read_text().split()})
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny_gpt2(len(words)).save_pretrained(tmp_path)
    monkeypatch.setattr(lora, "GRID", {"sgd": [1], "adam": [0.01]})
    lora.main(["--model", str(tmp_path), "--seconds", "0.05", "--batches", "1"])
    assert len(SCORE.findall(capsys.readouterr().out)) == 4
