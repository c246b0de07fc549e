import ast
import graphlib
from pathlib import Path

from dcn_meta import data


def test_imports_run_one_way():
    """Imports inside functions and for type checking count too."""
    graph = {
        path.stem: {
            name
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.level
            for name in ([node.module] if node.module else [alias.name for alias in node.names])
        }
        for path in Path(data.__file__).parent.glob("*.py")
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("augment") < order.index("preprocess") < order.index("source") < order.index("pool")
