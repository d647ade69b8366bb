"""Fingerprints a task's code, ignoring comments, docstrings, formatting and file location."""

import ast
import dis
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_LITERAL_TYPES = (str, bytes, int, float, complex, range, type(None))
_caches: dict[int, object] = {}
"""By ID, the containers that were empty when first serialized. They hold state, not code."""


def compute_code_fingerprints(reference: str, task_class: Any = None) -> dict[str, str]:
    """Return SHA-256 digests of the task `module:Class` and, by name, of the user modules it uses.

    `task_class` replaces the class or function that `reference` names. That module must already be
    imported.
    """
    module, _, name = reference.partition(":")
    exported_class = getattr(sys.modules.get(module), name, None)
    task_class = task_class or exported_class
    assert task_class is not None
    if task_class is not exported_class and isinstance(task_class, type):
        module, name = task_class.__module__, task_class.__qualname__
    path = _find_source(module)
    if path is None or reference.startswith("__main__:") or "<" in reference:
        # The rest of this module is the calling program, which is not part of the model.
        serializer = _ObjectSerializer(module)
        code, pending, seen = serializer.serialize(task_class), serializer.imports, {module}
    else:
        code, pending = _parse_module(module, path)
        code, seen = f"{name}\n{code}", {module}
    sources, package = {reference: code}, module.partition(".")[0]
    while pending:
        module = pending.pop()
        if module in seen or not module:
            continue
        seen.add(module)
        pending.add(module.rpartition(".")[0])
        top_name = module.partition(".")[0]
        if top_name in {"tidetune", "__main__"} or top_name in sys.stdlib_module_names:
            continue
        path = _find_source(module)
        if path and (top_name == package or not {"site-packages", "dist-packages"} & {*path.parts}):
            sources[module], imports = _parse_module(module, path)
            pending |= imports
    return {key: hashlib.sha256(sources[key].encode()).hexdigest() for key in sorted(sources)}


def _find_source(module: str) -> Path | None:
    """Locate `module` without importing it or its parent packages."""
    top_name, *parts = module.split(".")
    try:
        spec = find_spec(top_name)
    except ImportError, ValueError:
        return None
    if spec is None:
        return None
    candidates = [Path(spec.origin)] if spec.origin and not parts else []
    for directory in (spec.submodule_search_locations or ()) if parts else ():
        base = Path(directory, *parts)
        candidates += [base / "__init__.py", base.with_suffix(".py")]
    return next((path for path in candidates if path.suffix == ".py" and path.is_file()), None)


def _parse_module(module: str, path: Path) -> tuple[str, set[str]]:
    """Return the normalized source of `module`, and the names of the modules it may import."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:
        return "", set()  # differs from the fingerprint of any code that can run
    tree.body = [
        node
        for node in tree.body
        if not (isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'")
    ]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    return _unparse_without_docstrings(tree), {package, *iter_imports(tree, package)}


def iter_imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield the absolute names that `tree` imports. An empty `package` omits relative imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)


def _unparse_without_docstrings(tree: ast.AST) -> str:
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                child
                for child in body
                if not (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant))
            ]
    return ast.unparse(tree)


def _hash_array(array: Any) -> str:
    """Hash the bytes of a numeric array or tensor, since a script's globals include its data."""
    try:
        values = np.ascontiguousarray(array)
    except TypeError, RuntimeError:  # a tensor on a GPU, in bfloat16 or with a gradient
        values = None
    if values is None or values.dtype.kind not in "biufc":
        return hashlib.sha256(repr(array.tolist()).encode()).hexdigest()
    return f"{values.dtype}{values.shape}{hashlib.sha256(values.data).hexdigest()}"


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _iter_instructions(instruction.argval)
        else:
            yield instruction


class _ObjectSerializer:
    """Serializes a class of a script or notebook with the globals and closures that it uses."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._ancestors: set[int] = set()
        self.imports: set[str] = set()

    def serialize(self, value: object) -> str:
        if id(value) in self._ancestors:
            return "<cycle>"
        self._ancestors.add(id(value))
        text = self._serialize_value(value)
        self._ancestors.remove(id(value))
        return text

    def _serialize_value(self, value: object) -> str:
        if isinstance(value, _LITERAL_TYPES):
            return repr(value)
        if id(value) in _caches or (isinstance(value, dict | list | set) and not value):
            _caches[id(value)] = value
            return "[]"
        if isinstance(value, Mapping):
            return self.serialize(list(value.items()))
        if isinstance(value, list | tuple):
            return f"[{','.join(map(self.serialize, value))}]"
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.serialize, value)))
        if isinstance(value, ModuleType):
            self.imports.add(value.__name__)
            return value.__name__
        if isinstance(value, property):
            return self.serialize(value.fget)
        if hasattr(value, "tolist") and not isinstance(value, type):
            return _hash_array(value)
        if not isinstance(value, type | FunctionType):
            members = getattr(value, "__dict__", {})
            if wrapped := getattr(value, "__wrapped__", None) or getattr(value, "func", None):
                arguments = [getattr(value, key, None) for key in ("args", "keywords")]
                return self.serialize([wrapped, arguments])
            is_own_type = type(value).__module__ == self._module
            return self.serialize([type(value), members if is_own_type else None])
        if evaluator := getattr(value, "tidetune_evaluator", None):
            return self.serialize([vars(value)["__wrapped__"], evaluator])
        if value.__module__ != self._module:
            self.imports.add(value.__module__ or "")
            return value.__qualname__
        if isinstance(value, FunctionType):
            return self._serialize_function(inspect.unwrap(value))
        members = {
            name: member
            for name, member in vars(value).items()
            if not name.startswith("__annotate")
            and (not name.startswith("__") or isinstance(member, FunctionType))
        }
        return self.serialize([value.__bases__, members])

    def _serialize_function(self, function: FunctionType) -> str:
        instructions = list(_iter_instructions(function.__code__))
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
            code = _unparse_without_docstrings(tree)
        except OSError, SyntaxError:  # no source, as for standard input
            code = self.serialize([(item.opname, item.argval) for item in instructions])
        self.imports |= {item.argval for item in instructions if item.opname == "IMPORT_NAME"}
        names = {
            item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        }
        names -= {item.argval for item in instructions if item.opname == "STORE_GLOBAL"}  # state
        used_globals = {n: function.__globals__.get(n) for n in sorted(names) if n[:2] != "__"}
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        defaults = function.__defaults__, function.__kwdefaults__
        return self.serialize([code, used_globals, closure, defaults])
