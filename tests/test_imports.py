import ast
import graphlib
from collections import Counter
from pathlib import Path

import grimp

import etude


def test_no_modules_import_each_other_even_for_types_or_inside_functions():
    graph = grimp.build_graph("etude", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_each_class_name_means_one_thing():
    trees = (ast.parse(path.read_text()) for path in Path(etude.__file__).parent.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == ["Run"]  # and control.Run
