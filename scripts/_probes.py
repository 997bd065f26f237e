"""Put a probe before each statement and on each branch of the package: a store of 1 into its own byte of ``HITS``."""

import ast
from pathlib import Path
from types import CodeType
from typing import NamedTuple

HITS = "<the hits>"  # a constant that _probe_loader replaces, as it loads the code, with a shared mapping


class Probe(NamedTuple):
    file: Path
    line: int
    branch: str  # empty for a statement


class _Prober(ast.NodeVisitor):
    def __init__(self, file: Path, probes: list[Probe]) -> None:
        self._file = file
        self._probes = probes

    def generic_visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            return
        super().generic_visit(node)
        for field in ("body", "orelse", "finalbody"):
            if isinstance(statements := getattr(node, field, None), list):
                statements[:] = [each for statement in statements for each in self._with_probe(statement)]
        if isinstance(node, ast.For) or (isinstance(node, ast.If | ast.While) and ast.unparse(node.test) != "True"):
            node.body.insert(0, self._probe(node, "into the body"))
            node.orelse.insert(0, self._probe(node, "past the body"))

    def _with_probe(self, statement: ast.stmt) -> list[ast.stmt]:
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
        if is_docstring or is_future or isinstance(statement, ast.Global | ast.Nonlocal):
            return [statement]
        return [self._probe(statement, ""), statement]

    def _probe(self, node: ast.stmt, branch: str) -> ast.stmt:
        byte = ast.Subscript(ast.Constant(HITS), ast.Constant(len(self._probes)), ast.Store())
        self._probes.append(Probe(self._file, node.lineno, branch))
        return ast.fix_missing_locations(ast.copy_location(ast.Assign([byte], ast.Constant(1)), node))


def compile_with_probes(file: Path, probes: list[Probe]) -> CodeType:
    """The new probes are appended to ``probes``, in the order of their bytes."""
    tree = ast.parse(file.read_bytes())
    _Prober(file, probes).visit(tree)
    return compile(tree, str(file), "exec", dont_inherit=True)
