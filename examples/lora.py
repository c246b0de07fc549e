"""Meta-learns a LoRA start from which a pretrained language model learns new word categories in two gradient steps.

A task gives each of four categories a letter at random, and shows two words of each. The model must then follow other
words with the right letter. Test tasks use categories that training never saw.

    python examples/lora.py   # needs transformers and peft; downloads DistilGPT2
"""

import argparse
import copy
import itertools
import random
from pathlib import Path

import torch
import torch.nn.functional as fn
from common import Batch, interval, race, train, tuned
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import dcn_meta

LETTERS = "ABCD"
SHOTS = 2
STEPS = 2
TASKS = 4
GRID = {"sgd": [0.3, 1, 3, 10], "adam": [0.005, 0.01, 0.014, 0.02, 0.028, 0.04]}


class Answerer(nn.Module):
    """A GPT-2 with LoRA in its last blocks. It returns the logits of the answer letters as the next token."""

    def __init__(self, model: PreTrainedModel, letters: list[int], blocks: int = 2, rank: int = 16) -> None:
        super().__init__()
        config = LoraConfig(
            r=rank,
            lora_alpha=rank,
            target_modules=["c_attn", "c_fc", "c_proj"],
            layers_to_transform=list(range(model.config.n_layer))[-blocks:],
            fan_in_fan_out=True,
        )
        self.register_buffer("letters", model.lm_head.weight[letters].detach())
        self.body = get_peft_model(model, config).transformer.eval()  # no dropout

    def forward(self, ids: Tensor) -> Tensor:
        return self.body(input_ids=ids, use_cache=False).last_hidden_state[:, -1] @ self.letters.T


def read_categories(tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """The prompt "The <word>" for each word, as `[categories, words, tokens]`. Every word is one GPT-2 token."""
    lines = Path(__file__).with_name("categories.txt").read_text().splitlines()[1:]
    return torch.tensor([[tokenizer.encode(f"The {word}") for word in line.split()[1:]] for line in lines])


def draw(categories: Tensor, rng: random.Random, queries: int = 2) -> Batch:
    """A batch of tasks. No query is among its task's examples."""
    tasks = []
    for _ in range(TASKS):
        chosen = categories[rng.sample(range(len(categories)), len(LETTERS))]
        tasks.append(torch.stack([words[rng.sample(range(len(words)), SHOTS + queries)] for words in chosen]))
    x = torch.stack(tasks)  # [tasks, letters, words, tokens]
    y = torch.arange(len(LETTERS))[:, None].expand(x.shape[:3])
    support_x, query_x = (part.flatten(1, 2) for part in x.split([SHOTS, queries], 2))
    support_y, query_y = (part.flatten(1, 2) for part in y.split([SHOTS, queries], 2))
    return support_x, support_y, query_x, query_y


def accuracy(learner: dcn_meta.Learner, batches: list[Batch]) -> Tensor:
    """The percentage of each task's queries that are answered correctly after adapting."""
    learner.eval()
    right = [learner(x, y, query_x).argmax(-1) == query_y for x, y, query_x, query_y in batches]
    return 100 * torch.cat(right).float().mean(1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="the name or folder of a GPT-2")
    parser.add_argument("--seconds", type=float, default=100, help="training time for each of the two learners")
    parser.add_argument("--batches", type=int, default=40, help=f"test batches, of {TASKS} tasks each")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    rng = random.Random(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # The plain loop needs eager attention, since torch's fused attention has no second derivative.
    model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="eager")
    net = Answerer(model, [tokenizer.encode(f" {letter}")[0] for letter in LETTERS])
    train_words, val_words, test_words = read_categories(tokenizer).split([30, 8, 10])
    val = [draw(val_words, rng, queries=3) for _ in range(1 + args.batches // 8)]
    test = [draw(test_words, rng, queries=3) for _ in range(args.batches)]
    print(race(net, draw(train_words, rng), STEPS, 0.1, fn.cross_entropy, repeats=7))

    print(f"Accuracy in percent after {STEPS} steps, on {TASKS * len(test)} tasks of unseen categories:")
    best = tuned(net, STEPS, GRID, lambda learner: accuracy(learner, val))
    label = "New LoRA, {optimizer} at {lr}".format(**best)
    print(f"{label:36}{interval(accuracy(dcn_meta.MAML(net, STEPS, **best), test))}")
    for name, lr, inner in (("New LoRA, learned rates", 0.0, best), ("Meta-learned LoRA", 0.002, {"lr": 0.1})):
        learner = dcn_meta.MAML(copy.deepcopy(net), STEPS, rates="log", **inner)
        steps = train(learner, (draw(train_words, rng) for _ in itertools.count()), args.seconds, lr, rate_lr=0.05)
        print(f"{name:36}{interval(accuracy(learner, test))}  ({steps} outer steps)", flush=True)

    nearest_mean = dcn_meta.ProtoNet(nn.Sequential(model.get_input_embeddings(), nn.Flatten()))
    print(f"{'Nearest mean embedding, no steps':36}{interval(accuracy(nearest_mean, test))}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
