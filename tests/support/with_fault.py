"""Run the command with one piece of source changed: with_fault.py FILE RIGHT WRONG ARGUMENTS...

If the first of the arguments is a Python file, that is run in place of the command.

RIGHT and WRONG are each an expression, or some whole statements. RIGHT is looked for by its syntax
tree, in which names may have been changed, so its layout does not matter. FILE is only where the
search starts. WRONG gets the same new names, so it may use only those of ours that RIGHT has.
"""

import ast
import os
import runpy
import sys
from collections import defaultdict
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(find_spec("refengine").origin).parent
# The field of each node that holds a name, and the kind of that name. A variable and an attribute
# that are spelt alike can be renamed apart.
NAMED = {
    ast.Name: ("id", "variable"),
    ast.arg: ("arg", "variable"),
    ast.Attribute: ("attr", "attribute"),
    ast.keyword: ("arg", "attribute"),
}


class Place(NamedTuple):
    file: str
    nodes: list
    names: dict  # (kind, a name in RIGHT) -> that name in the source

    @property
    def n_renamed(self):
        return sum(old != new for (_, old), new in self.names.items())


def package_trees():
    folders = os.walk(PACKAGE, followlinks=True)  # in a checkout, kernels/ is a link
    paths = [Path(at, name) for at, _, names in folders for name in names if name.endswith(".py")]
    return {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in paths}


def parsed(code):
    body = ast.parse(code).body
    return [body[0].value] if len(body) == 1 and isinstance(body[0], ast.Expr) else body


def outline(node):
    return type(node), *map(type, ast.iter_child_nodes(node))


def starts(trees):
    """By their outlines: each expression, and each statement with those after it, in its file."""
    found = defaultdict(list)
    for file, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.expr):
                found[outline(node)].append((file, [node]))
                continue
            for body in (getattr(node, field, ()) for field in ("body", "orelse", "finalbody")):
                for i, statement in enumerate(body):
                    found[outline(statement)].append((file, body[i:]))
    return found


def fits(pattern, node, names):
    """Whether they are the same but for their names, which are noted in `names`."""
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, list):
        pairs = zip(pattern, node, strict=False)
        return len(pattern) == len(node) and all(fits(a, b, names) for a, b in pairs)
    if not isinstance(pattern, ast.AST):
        return pattern == node
    name_field, kind = NAMED.get(type(pattern), ("", ""))
    for field, ours in ast.iter_fields(pattern):
        theirs = getattr(node, field)
        if field == name_field:
            if names.setdefault((kind, ours), theirs) != theirs:
                return False
        elif not fits(ours, theirs, names):
            return False
    return True


def places(right, starts):
    pattern = parsed(right)
    for file, nodes in starts[outline(pattern[0])]:
        if fits(pattern, nodes[: len(pattern)], names := {}):
            if len({(kind, new) for (kind, _), new in names.items()}) == len(names):  # none merged
                yield Place(file, nodes[: len(pattern)], names)


def locate(right, starts):
    """The one place that fits or, of several, the one with the fewest new names."""
    found = list(places(right, starts))
    fewest = min((place.n_renamed for place in found), default=0)
    best = [place for place in found if place.n_renamed == fewest]
    assert len(best) == 1, f"{right!r} fits {len(best)} places: {[each.file for each in best]}"
    return best[0]


def rename(nodes, names):
    for node in (node for tree in nodes for node in ast.walk(tree) if type(node) in NAMED):
        field, kind = NAMED[type(node)]
        setattr(node, field, names.get((kind, getattr(node, field)), getattr(node, field)))
    return nodes


def plant(tree, place, wrong):
    class Planter(ast.NodeTransformer):
        def visit(self, node):
            if node is not place.nodes[0]:
                return None if node in place.nodes else self.generic_visit(node)
            new = rename(parsed(wrong), place.names)
            for each in (each for part in new for each in ast.walk(part)):
                ast.copy_location(each, node)
            if isinstance(node, ast.expr):
                return new[0]
            return [ast.Expr(each) if isinstance(each, ast.expr) else each for each in new]

    return ast.fix_missing_locations(Planter().visit(tree))


def faulty_source(file, right, wrong):
    """The file that has the code, and its tree with the fault planted."""
    trees = {file: ast.parse((PACKAGE / file).read_text())} if (PACKAGE / file).exists() else {}
    if all(place.n_renamed for place in places(right, starts(trees))):
        trees = package_trees()  # it has moved, or has other names
    place = locate(right, starts(trees))
    return place.file, plant(trees[place.file], place, wrong)


def main(file, right, wrong, *arguments):
    (file, tree), get_code = faulty_source(file, right, wrong), SourceFileLoader.get_code

    def get_faulty_code(loader, name):
        if loader.path.endswith(f"/refengine/{file}"):
            return compile(tree, loader.path, "exec")
        return get_code(loader, name)

    SourceFileLoader.get_code = get_faulty_code
    if arguments[0].endswith(".py"):
        sys.argv = list(arguments)
        runpy.run_path(arguments[0])
    else:
        sys.exit(__import__("refengine.cli").cli.main(list(arguments)))


if __name__ == "__main__":
    main(*sys.argv[1:])
