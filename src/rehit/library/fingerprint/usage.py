"""Reads from bytecode which parts of its variables a function uses, and which it writes.

`config.model` uses one attribute, and `calls.append(x)` or `total += 1` reads nothing that a result could
depend on. Any pattern that is not known here counts as a use of the whole value.
"""

import dis
import functools
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rehit.library.fingerprint.definitions import code_objects

Step = str | tuple[Any]  # an attribute's name, or a constant subscript in a tuple
Uses = frozenset[tuple[Step, ...]]  # the paths that are read, from one value

WHOLE: Uses = frozenset({()})
CALLED: Uses = frozenset({("__call__",)})
UNUSED: Uses = frozenset()

# These methods of the built-in containers return nothing about the content.
_APPENDERS = frozenset({"append", "appendleft", "extend", "insert"})
_BLIND_WRITERS = _APPENDERS | {"add", "discard", "update", "clear"}
_WRITERS = _BLIND_WRITERS | {"pop", "popleft", "popitem", "remove", "setdefault", "sort", "move_to_end"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_ATTR")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class _Op(NamedTuple):
    name: str
    value: Any = None
    text: str = ""
    start: Any = None  # where the expression lies in the source
    end: Any = None


@dataclass
class Usage:
    """What one function, with the functions nested in it, does with names."""

    globals: dict[str, Uses] = field(default_factory=lambda: defaultdict(frozenset))
    locals: dict[str, Uses] = field(default_factory=lambda: defaultdict(frozenset))  # and closure cells
    imports: list[tuple[str, tuple[str, ...], str]] = field(default_factory=list)  # module, members, alias
    written: set[Step] = field(default_factory=set)  # the last step to whatever it changes
    passed: set[Step] = field(default_factory=set)  # the last step to whatever it uses whole
    grown: set[Step] = field(default_factory=set)  # the last step to whatever it appends to
    consulted: set[Step] = field(default_factory=set)  # each step to whatever it reads, beyond a length
    aliases: list[tuple[str, Step]] = field(default_factory=list)  # a local variable, and its source
    changes_an_argument: bool = False
    has_a_history_argument: bool = False
    words: set[str] = field(default_factory=set)  # its names and text constants

    def of_local(self, name: str) -> Uses:
        is_hidden = not self.words.isdisjoint(("super", "locals", "vars", "eval", "exec"))
        return WHOLE if is_hidden else self.locals.get(name, UNUSED)


def steps_of(uses: Uses) -> list[Step]:
    return sorted({path[0] for path in uses if path}, key=repr)


def below(uses: Uses, step: Step) -> Uses:
    return frozenset(path[1:] for path in uses if path and path[0] == step)


def is_only_written(uses: Uses) -> bool:
    return all(path and path[0] in _BLIND_WRITERS for path in uses)


def first_argument_uses(function: Any) -> Uses:
    """What a method uses of its object."""
    code = function.__code__ if isinstance(function, types.FunctionType) else None
    return usage_of(code).of_local(code.co_varnames[0]) if code and code.co_argcount else WHOLE


def receives_values(code: types.CodeType) -> bool:
    """Whether a generator uses what `send` gives it."""
    ops = _ops(code)
    resumed = (index for index, op in enumerate(ops) if op.name == "RESUME" and op.value & 3 == 1)
    return any(ops[index + 1].name != "POP_TOP" for index in resumed)


@functools.lru_cache(maxsize=4096)
def usage_of(function_code: types.CodeType) -> Usage:
    usage = Usage()
    for code in code_objects(function_code):
        usage.words.update(code.co_names, _texts(code.co_consts))
        ops = [*_ops(code), *[_Op("")] * 4]
        for index, op in enumerate(ops):
            if op.name in _GLOBAL_LOADS:
                usage.globals[op.value] |= _follow(usage, function_code, ops, index)
            if op.name.startswith("LOAD_") and op.name.endswith(("FAST", "DEREF", "NAME")):
                usage.locals[op.value] |= _follow(usage, function_code, ops, index)
            elif op.name in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
                op.name == "STORE_DEREF" and op.value in function_code.co_freevars
            ):
                usage.written.add(op.value)
            elif op.name == "IMPORT_NAME":
                alias = ops[index + 1].value if ops[index + 1].name in ("STORE_FAST", "STORE_DEREF") else ""
                module = "." * ops[index - 2].value + op.value
                usage.imports.append((module, ops[index - 1].value or (), alias))
    histories = usage.grown & usage.consulted
    usage.grown.update(source for name, source in usage.aliases if name in histories)
    usage.has_a_history_argument = not histories.isdisjoint(_arguments_of(function_code))
    if function_code.co_name in ("__init__", "__post_init__"):  # these write to a new object
        usage.written.clear()
        usage.grown.clear()
    return usage


def _arguments_of(code: types.CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _follow(usage: Usage, code: types.CodeType, ops: list[_Op], index: int) -> Uses:
    """The path that is read from the variable that `ops[index]` loads. Notes what is written."""
    load, path = ops[index], []
    is_measured = ops[index - 1][:2] == ("LOAD_GLOBAL", "len")
    while True:
        first, second = ops[index + 1 : index + 3]
        if first.name in _ATTRIBUTE_LOADS:
            path.append(first.value)
            index += 1
        elif _is_key(first) and (second.name == "BINARY_SUBSCR" or second.text == "[]"):
            path.append((first.value,))
            index += 2
        else:
            break
    steps: list[Step] = [load.value, *path]
    target = _blind_write(steps, *ops[index + 1 : index + 4])
    # The instructions that belong to larger expressions which start with this one, innermost first.
    outer = [
        op for op in ops[index + 1 :] if load.start and op.start == load.start and op.end > ops[index].end
    ]
    is_blind = target is not None
    if path and path[-1] in _WRITERS:
        target = steps[-2]
    elif not is_blind and any(map(_is_write, outer)):
        target = steps[-1]
    arguments = _arguments_of(code)
    # Any other local variable most likely holds a new object.
    if target is not None and (load.name in _GLOBAL_LOADS or load.value in arguments + code.co_freevars):
        usage.written.add(target)
        usage.changes_an_argument |= not path[1:] and load.value in set(arguments) - {"self", "cls"}
    if is_blind:
        return UNUSED
    methods = {*path[-1:], *(op.value for op in outer if op.name in _ATTRIBUTE_LOADS)}
    if target is not None and methods & _APPENDERS:
        usage.grown.add(target)
    elif not is_measured and methods.isdisjoint(_BLIND_WRITERS | {"remove"}):
        usage.consulted.update(steps)
        following = ops[(ops.index(outer[-1]) if outer else index) + 1]
        if following.name in ("STORE_FAST", "STORE_DEREF"):
            usage.aliases += [(following.value, step) for step in steps if step != "self"]
    if outer and outer[0].name.startswith(("CALL", "PRECALL", "KW_NAMES")):
        return frozenset({(*path, "__call__")})
    usage.passed.add(steps[-1])
    return frozenset({tuple(path)})


def _blind_write(steps: list[Step], first: _Op, second: _Op, third: _Op) -> Step | None:
    """What is assigned to, if the next instructions only store into the value or count with it."""
    if first.name in ("STORE_ATTR", "DELETE_ATTR"):
        return str(first.value)
    if first[:2] == ("COPY", 1) and second.name == "LOAD_ATTR":  # x.name += …
        return str(second.value)
    if first.name not in (*_CONSTANT_LOADS, "LOAD_FAST", "LOAD_DEREF"):
        return None
    if second.name in ("STORE_SUBSCR", "DELETE_SUBSCR") or second[:2] == third[:2] == ("COPY", 2):
        return (first.value,) if _is_key(first) else steps[-1]
    is_count = second.text in ("+=", "-=") and third.name in ("STORE_GLOBAL", "STORE_DEREF")
    return steps[0] if is_count and steps == [third.value] else None


def _is_key(op: _Op) -> bool:
    return op.name in _CONSTANT_LOADS and type(op.value) in (str, int)


def _is_write(op: _Op) -> bool:
    return op.name in _STORES or (op.name in _ATTRIBUTE_LOADS and op.value in _WRITERS)


def _texts(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _texts(constant)
        elif isinstance(constant, str):
            yield constant


def _ops(code: types.CodeType) -> list[_Op]:
    """The instructions, with the variants and pairs of newer Pythons spelt as single plain ones."""
    ops = []
    for each in dis.get_instructions(code):
        line, end_line, column, end_column = each.positions or (None,) * 4
        span = () if column is None else ((line, column), (end_line, end_column))
        name = each.opname.replace("_BORROW", "").removesuffix("_CHECK")
        if name.count("_FAST") == 2:
            pair = zip(name.replace("FAST_", "FAST ").split(), each.argval, strict=True)
            ops += [_Op(half, value) for half, value in pair]
        elif name not in ("EXTENDED_ARG", "NOP", "PUSH_NULL"):
            text = each.argrepr if name == "BINARY_OP" else ""
            ops.append(_Op(name, each.argval, text, *span))
    return ops
