"""Join a module and the parts of edgekit that it uses into one script."""

import ast
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _Module:
    lines: list[str]
    tree: ast.Module

    def text(self, node: ast.stmt) -> str:
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        return "".join(self.lines[first - 1 : node.end_lineno])


def bundle(main: str, extras: Sequence[str], replacements: dict[str, str]) -> str:
    """The source of `main`, behind the definitions and methods that it reaches in its imports and in `extras`.

    `replacements` gives new values, as source, to constants of `main`.
    """
    modules: dict[str, _Module] = {}
    for name in (*extras, main):
        _load(name, modules)
    entry = modules.pop(main)
    body = []
    for node in entry.tree.body[1:]:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            name = _defined(node) or ""
            body.append(f"{name} = {replacements[name]}\n" if name in replacements else entry.text(node))

    # Annotations are never evaluated in the script, so what only they name is left out.
    parts: list[str] = []
    used: set[str] = set()
    while (reached := set(_names(ast.parse("".join(parts + body))))) != used:
        used = reached
        parts = [
            _trimmed(module, node, used)
            for module in modules.values()
            for node in module.tree.body
            if _defined(node) in used or _is_setting(node)
        ]
    imports = {line for module in (*modules.values(), entry) for line in _outside_imports(module, used)}
    header = entry.text(entry.tree.body[0]) + "\nfrom __future__ import annotations\n\n"
    return "\n\n".join([header + "".join(sorted(imports, key=lambda line: (line[0] == "f", line))), *parts, *body])


def _load(name: str, modules: dict[str, _Module]) -> None:
    """Add a module after those that it imports from edgekit."""
    spec = importlib.util.find_spec(name)
    if name in modules or spec is None or spec.origin is None:
        return
    source = Path(spec.origin).read_text("utf-8")
    tree = ast.parse(source)
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and _is_ours(node):
            _load(importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent), modules)
    modules[name] = _Module(source.splitlines(keepends=True), tree)


def _is_ours(node: ast.ImportFrom) -> bool:
    return node.level > 0 or (node.module or "").startswith("edgekit")


def _outside_imports(module: _Module, used: set[str]) -> Iterator[str]:
    for node in module.tree.body:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not _is_ours(node)):
            source = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if (alias.asname or alias.name.partition(".")[0]) in used:
                    yield f"{source}import {ast.unparse(alias)}\n"


def _defined(node: ast.stmt) -> str | None:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Assign | ast.AnnAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        return target.id if isinstance(target, ast.Name) else None
    return None


def _is_setting(node: ast.stmt) -> bool:
    """Such as `os.environ[...] = ...`, which nothing names and which switches telemetry off."""
    return isinstance(node, ast.Assign) and _defined(node) is None


def _trimmed(module: _Module, node: ast.stmt, used: set[str]) -> str:
    """A definition's text. A class loses the methods that nothing names."""
    text = module.text(node)
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(member, ast.FunctionDef) and member.name not in used and not member.name.startswith("__"):
            text = text.replace("\n" + module.text(member), "")
    return text


def _names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name | ast.Attribute):
        yield node.id if isinstance(node, ast.Name) else node.attr
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _names(child)
