"""Translates the `portable` functions of the CPU path to CUDA, so that their source is shared.

The supported syntax is assignment, `if`, `while`, `for` over `range`, and `return`, on scalars and
one-dimensional arrays. `//` and `%` need non-negative operands, and `**` the exponent 2. A variable
has the type and the block scope of its first assignment. Arrays become pointers, so they have no
length; `np.zeros(n)` declares a local one. Module-level numbers and arrays are constants.
"""

import ast
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/", ast.Mod: "%", ast.USub: "-",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
    ast.And: "&&", ast.Or: "||", ast.Not: "!",
}  # fmt: skip
_SCALAR_TYPES = {"None": "void", "bool": "bool", "int": "long long", "float": "double"}
_FUNCTIONS = {
    "abs": "fabs",
    "int": "(long long)",
    "max": "get_max",
    "min": "get_min",
    "np.float64": "(double)",
    "np.int32": "(int)",
}


def transpile_functions(functions: Sequence[Any]) -> str:
    """Return `functions` as device functions, after the functions and arrays that they use."""
    definitions: dict[str, str] = {}
    for function in functions:
        _FunctionTranspiler(function, definitions).add_definition()
    return "\n".join(definitions.values())


class _FunctionTranspiler:
    def __init__(self, function: Any, definitions: dict[str, str]) -> None:
        self._function, self._definitions = function.py_func, definitions

    def add_definition(self) -> None:
        [node] = ast.parse(inspect.getsource(self._function)).body
        assert isinstance(node, ast.FunctionDef) and node.returns
        annotations = {a.arg: ast.unparse(a.annotation) for a in node.args.args if a.annotation}
        types = {name: _SCALAR_TYPES.get(kind, f"T_{name}") for name, kind in annotations.items()}
        generics = [f"typename {kind}" for kind in types.values() if kind.startswith("T_")]
        self._definitions[node.name] = "{} __device__ {} {}({}) {}".format(
            f"template <{', '.join(generics)}>" if generics else "",
            _SCALAR_TYPES[ast.unparse(node.returns)],
            node.name,
            ", ".join(f"{kind} {name}" for name, kind in types.items()),
            self._convert_block(node.body, {*types}),
        )

    def _convert_block(self, body: list[ast.stmt], outer_names: set[str]) -> str:
        names = outer_names.copy()
        lines = [line for node in body for line in self._convert_statement(node, names)]
        return "\n".join(["{", *lines, "}"])

    def _convert_statement(self, node: ast.stmt, names: set[str]) -> Iterator[str]:
        """`names` are the variables in scope, to which an assignment may add."""
        convert = self._convert_expression
        match node:
            case ast.Expr(ast.Constant()):  # A docstring.
                pass
            case ast.Expr(value):
                yield f"{convert(value)};"
            case ast.Return(value):
                yield f"return {convert(value) if value else ''};"
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if all(
                isinstance(target, ast.Name) and target.id not in names for target in targets
            ):
                for target, value in zip(targets, values, strict=True):
                    yield from self._convert_statement(ast.Assign([target], value), names)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="zeros"), [size])):
                names.add(name)
                yield f"double {name}[{convert(size)}] = {{}};"
            case ast.Assign([ast.Name(name)], value) if name not in names:
                names.add(name)
                yield f"auto {name} = {convert(value)};"
            case ast.Assign(targets, value):
                yield " = ".join(map(convert, [*targets, value])) + ";"
            case ast.AugAssign(target, ast.Add(), value):
                yield f"{convert(target)} += {convert(value)};"
            case ast.If(test, body, orelse):
                yield f"if ({convert(test)}) {self._convert_block(body, names)}"
                yield f"else {self._convert_block(orelse, names)}"
            case ast.While(test, body, []):
                yield f"while ({convert(test)}) {self._convert_block(body, names)}"
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), arguments), body, []):
                bounds = ["0"] * (len(arguments) == 1) + [*map(convert, arguments), "1"]
                yield "#pragma unroll 1"  # Unrolling the fit's loops doubles the compile time.
                yield f"for (int {name} = {bounds[0]}; {name} < {bounds[1]}; {name} += {bounds[2]})"
                yield self._convert_block(body, names | {name})
            case _:
                raise SyntaxError(f"cannot translate to CUDA: {ast.unparse(node)}")

    def _convert_expression(self, node: ast.expr) -> str:
        convert = self._convert_expression
        match node:
            case ast.Constant(int() | float() as number):
                return _format_number(number)
            case ast.Name(name):
                return self._convert_name(name)
            case ast.Subscript(array, ast.Slice(ast.expr() as start, None, None)):
                return f"({convert(array)} + {convert(start)})"
            case ast.Subscript(array, ast.Tuple(indices)):
                return convert(array) + "".join(f"[{convert(index)}]" for index in indices)
            case ast.Subscript(array, index):
                return f"{convert(array)}[{convert(index)}]"
            case ast.UnaryOp(operator, operand):
                return f"({_OPERATORS[type(operator)]}{convert(operand)})"
            case ast.BinOp(left, ast.Div(), right):
                return f"divide({convert(left)}, {convert(right)})"
            case ast.BinOp(left, ast.Pow(), ast.Constant(2)):
                return f"square({convert(left)})"
            case ast.BinOp(left, operator, right):
                return f"({convert(left)} {_OPERATORS[type(operator)]} {convert(right)})"
            case ast.BoolOp(operator, values):
                return f"({_OPERATORS[type(operator)].join(map(convert, values))})"
            case ast.Compare(left, operators, rights):
                pairs = zip([left, *rights], operators, rights, strict=False)
                tests = [f"{convert(a)} {_OPERATORS[type(op)]} {convert(b)}" for a, op, b in pairs]
                return f"({' && '.join(tests)})"
            case ast.IfExp(test, body, orelse):
                return f"({convert(test)} ? {convert(body)} : {convert(orelse)})"
            case ast.Call(function, arguments, []):
                name = ast.unparse(function).removeprefix("math.")
                name = _FUNCTIONS.get(name) or self._convert_name(name)
                return f"({name}({', '.join(map(convert, arguments))}))"
        raise SyntaxError(f"cannot translate to CUDA: {ast.unparse(node)}")

    def _convert_name(self, name: str) -> str:
        """Inline a module-level number, and define a module-level array or function."""
        is_local = name in self._function.__code__.co_varnames
        value = None if is_local else self._function.__globals__.get(name)
        if isinstance(value, int | float):
            return _format_number(value)
        if isinstance(value, np.ndarray):
            kind = {"float32": "float", "float64": "double"}[value.dtype.name]
            shape = "".join(f"[{length}]" for length in value.shape)
            items = ", ".join(map(repr, value.ravel().tolist()))
            self._definitions[name] = f"__device__ const {kind} {name}{shape} = {{{items}}};"
        elif hasattr(value, "py_func") and name not in self._definitions:
            _FunctionTranspiler(value, self._definitions).add_definition()
        return name


def _format_number(number: float) -> str:
    """Numba's integers have 64 bits."""
    return f"{number:d}LL" if isinstance(number, int) else repr(number)
