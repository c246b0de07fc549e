import torch

from bench.cases.ops import OPS
from support.ops import Case

TABLE = {op.make.__name__: op for op in OPS if len(op.passes) == 3}
"""The benchmark's entry for each op that has derivatives. A new op needs no other to be tested on both backends."""


def table_case(name):
    torch.manual_seed(0)
    bound, leaves = TABLE[name].make(*TABLE[name].small)

    def function(*inputs):
        constants = (x.to(inputs[0]) for x in bound.args[: -len(leaves)])
        return bound.func(*constants, *inputs, **bound.keywords)

    return Case(function, [x.detach().double() for x in leaves])
