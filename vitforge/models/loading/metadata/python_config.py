"""Read a config that is written in Python, without running it."""

import ast
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Code:
    """An expression whose value only running it would give. Using it as a value is an error."""

    source: str

    def __bool__(self) -> bool:
        raise TypeError(f"`{self.source}` is code, which is never run")

    def __str__(self) -> str:
        return self.source


def read_assignments(source: str) -> dict[str, Any]:
    """Each top-level name's value, where that is made of literals, dict() and earlier names."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"it is not Python: {error}") from error
    values: dict[str, Any] = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=node):
                values[name] = _value(node, values)
            case _:  # such as `model["head"] = ...`, which may change any name that it mentions
                mentioned = {n.id for n in ast.walk(statement) if isinstance(n, ast.Name)}
                values |= dict.fromkeys(mentioned & values.keys(), Code(ast.unparse(statement)))
    return values


def _value(node: ast.expr, known: dict[str, Any]) -> Any:
    match node:
        case ast.Name(id=name) if name in known:
            return known[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, known) for item in items]
        case ast.Dict(keys=keys, values=items) if all(keys):
            pairs = zip(keys, items, strict=True)
            return {str(_value(key, known)): _value(item, known) for key, item in pairs if key}
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            fields: dict[Any, Any] = {}
            for keyword in keywords:
                value = _value(keyword.value, known)
                if keyword.arg is None and not isinstance(value, dict):
                    return Code(ast.unparse(node))
                fields |= {keyword.arg: value} if keyword.arg else value
            return fields
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return Code(ast.unparse(node))
