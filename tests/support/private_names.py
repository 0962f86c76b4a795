"""A contract for `lint-imports`: no package uses a name that is private to another.

A subclass may use what it inherits. Any other `x._name` must be its user's own package's.
"""

import ast
from collections import defaultdict
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output

_DOCUMENTED = {"_asdict", "_exit", "_fields", "_replace"}  # Python's own, despite their underscore


def _is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in _DOCUMENTED


def _is_own(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def violations(sources):
    """sources: each module's text, by its dotted name."""
    defined, used = defaultdict(set), []
    for module, text in sources.items():
        package = module.split(".")[1:2]
        for node in ast.walk(ast.parse(text)):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    defined[*package].add(name)
                case ast.Name(id=name) if is_stored:
                    defined[*package].add(name)
                case ast.Attribute(attr=name) if _is_own(node):
                    defined[*package].update([name] * is_stored)
                case ast.Attribute(attr=name):
                    used.append((module, package, node.lineno, name))
                case ast.ImportFrom(names=aliases):
                    used += [(module, package, node.lineno, each.name) for each in aliases]
    return [
        f"{module}:{line}: {name}"
        for module, package, line, name in used
        if _is_private(name) and name not in defined[*package]
    ]


class PrivateNames(Contract):
    exempt = fields.ListField(fields.StringField())

    def check(self, graph, verbose):
        paths = {name: Path(*name.split(".")) for name in graph.modules - set(self.exempt)}
        files = {
            name: path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            for name, path in paths.items()
        }
        found = violations({name: file.read_text() for name, file in files.items()})
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in sorted(check.metadata["found"]):
            output.print_error(line, bold=False)
