"""What an interpreter that users have gets wrong, looked for in all of the source."""

import ast
import builtins
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def names(node, context):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def free_names(node):
    """Return the names that are read outside the comprehensions that bind them."""
    found = set().union(*map(free_names, ast.iter_child_nodes(node)))
    for loop in getattr(node, "generators", ()):
        found -= names(loop.target, ast.Store)
    return found | ({node.id} if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) else set())


def clashes(source):
    """Python 3.12.0 to 3.12.3 may take a global for a comprehension's variable of its name (CPython gh-118513)."""
    module = ast.parse(source)
    everywhere = {*vars(builtins), *(getattr(node, "name", None) for node in module.body)}
    everywhere |= {node.asname or node.name for node in ast.walk(module) if isinstance(node, ast.alias)}
    for function in (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        looped = set().union(*(names(node.target, ast.Store) for node in nodes if isinstance(node, ast.comprehension)))
        own = {node.arg for node in nodes if isinstance(node, ast.arg)}
        own = own.union(*(names(node.target, ast.Store) for node in nodes if isinstance(node, ast.For | ast.NamedExpr)))
        own = own.union(*(names(each, ast.Store) for node in nodes for each in getattr(node, "targets", ())))
        yield from ((function.name, name) for name in (looped & everywhere & free_names(function)) - own)


def test_the_search_finds_a_builtin_beside_a_comprehension_of_its_name():
    assert list(clashes("def f(x):\n    return [id for id in x], {id(each) for each in x}")) == [("f", "id")]


@pytest.mark.parametrize("folder", ["bundle_trainer", "bundles", "scripts"])
def test_no_function_uses_one_name_for_a_global_and_in_a_comprehension(folder):
    assert not [(file, clash) for file in (ROOT / folder).rglob("*.py") for clash in clashes(file.read_text("utf-8"))]
