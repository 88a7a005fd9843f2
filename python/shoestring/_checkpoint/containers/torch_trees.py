"""Naming the tensors in what `torch.save` was given."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

from shoestring._checkpoint.containers.pickles import DICT, LIST, SET, Name, Object
from shoestring._checkpoint.containers.scan_result import SINGLE_TENSOR_NAME, Malformed

# Tensors under the first of these keep their own names, so that they meet a plain state dict's.
_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "module", "net", "network")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_REBUILDS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_MOST_VISITS = 1 << 21
_MOST_DEPTH = 100
_LONGEST_KEY = 1024


class Leaf(NamedTuple):
    """A tensor as its pickle has it, or with no `call` anything else."""

    path: tuple[str, ...]
    call: Object | None
    is_inner: bool  # it is inside an object
    top: str  # the key or position that it is under at the root

    @property
    def name(self) -> str:
        """As a packet has it."""
        return "/".join(self.path) if self.path else SINGLE_TENSOR_NAME


def leaves_of(root: Any) -> Iterator[Leaf]:
    """Walks dicts, lists, modules and all other objects, in order."""
    return _Walk(root).visit(root, (), is_inner=False, top="")


def is_tensor_list(root: Any) -> bool:
    """Says whether it is a list or a tuple of tensors alone."""
    elements = _elements(root)
    return elements is not None and all(map(_tensor_call, elements))


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """Gives those of any kind of dict, or of a Namespace."""
    if not isinstance(value, Object):
        return None
    if value.maker == "argparse.Namespace":
        return value.state.items if _is(value.state, DICT) else None
    if not value.maker.lower().endswith("dict") and value.maker != "collections.Counter":
        return None
    given = value.arguments[0] if isinstance(value.arguments, tuple) and value.arguments else None
    if _is(given, LIST):  # as Python 2 saved an OrderedDict
        pairs = (_elements(pair) or [] for pair in given.elements)
        return [(pair[0], pair[1]) for pair in pairs if len(pair) == 2] + value.items
    return given.items + value.items if _is(given, DICT) else value.items


def attributes_of(value: Any) -> dict[str, Any]:
    """Gives an object's, or the items of a dict that have text for keys."""
    items = items_of(value) or items_of(getattr(value, "state", None)) or []
    return {key: item for key, item in items if isinstance(key, str)}


class _Walk:
    def __init__(self, root: Any) -> None:
        self._visits = 0
        self._open: set[int] = set()
        parts = attributes_of(root) if items_of(root) is not None else {"model": root}
        candidates = (parts[key] for key in _WEIGHTS_KEYS if key in parts)
        self._weights = next(filter(_holds_weights, candidates), None)

    def visit(self, value: Any, path: tuple[str, ...], is_inner: bool, top: str) -> Iterator[Leaf]:
        self._visits += 1
        if self._visits > _MOST_VISITS:
            raise Malformed(f"its pickle has over {_MOST_VISITS:,} values")
        call = _tensor_call(value)
        if call or not isinstance(value, Object | tuple) or id(value) in self._open:
            yield Leaf(path, call, is_inner, top)
            return
        children, is_plain = _children(value)
        is_weights = value is self._weights
        if not is_plain:
            yield Leaf(path, None, is_inner, top)
        if len(self._open) == _MOST_DEPTH:
            return
        is_root = not self._open
        self._open.add(id(value))
        if _is_module(value):
            for name, tensor in self._members(value, ""):
                own_path = (name,) if is_weights else (*path, name)
                yield from self.visit(tensor, own_path, not is_weights, name if is_root else top)
        for key, child in children:
            own_path = (key,) if is_weights and is_plain else (*path, key)
            yield from self.visit(
                child, own_path, is_inner or not is_plain, key if is_root else top
            )
        self._open.remove(id(value))

    def _members(self, module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        """Gives a pickled module's parameters and buffers, as its state dict names them."""
        parts = attributes_of(module)
        for part in _MODULE_PARTS:
            for name, member in attributes_of(parts.get(part)).items():
                self._visits += 1
                if self._visits > _MOST_VISITS or len(prefix) > _LONGEST_KEY:
                    raise Malformed("its modules hold each other")
                if part == "_modules":
                    yield from self._members(member, f"{prefix}{name}.")
                elif member is not None:
                    yield prefix + name, member


def _is(value: Any, maker: str) -> TypeGuard[Object]:
    return isinstance(value, Object) and value.maker == maker


def _is_module(value: Any) -> bool:
    return items_of(value) is None and all(part in attributes_of(value) for part in _MODULE_PARTS)


def _holds_weights(value: Any) -> bool:
    return _is_module(value) or any(_tensor_call(item) for _, item in items_of(value) or [])


def _elements(value: Any) -> list[Any] | None:
    if isinstance(value, tuple):
        return list(value)
    if _is(value, SET) and isinstance(value.arguments, tuple) and value.arguments:
        return value.arguments[0].elements if _is(value.arguments[0], LIST) else None
    return value.elements if _is(value, LIST) or _is(value, SET) else None


def _children(value: Any) -> tuple[list[tuple[str, Any]], bool]:
    """Also says whether it is a plain container, and not an object with a meaning of its own."""
    if (elements := _elements(value)) is not None:
        return [(str(i), element) for i, element in enumerate(elements)], True
    if (items := items_of(value)) is not None:
        return [(_key_text(key), item) for key, item in items], True
    if _is_module(value):
        return [(k, v) for k, v in attributes_of(value).items() if k not in _MODULE_PARTS], False
    if value.maker == "torch._utils._rebuild_qtensor":  # Its scales stay among the plain bytes.
        levels = tuple(_elements(value.arguments) or [])[:4]
        return [("levels", Object(_REBUILDS[0], levels))], False
    parts = [(_key_text(key), item) for key, item in value.items + (items_of(value.state) or [])]
    rest = [*(_elements(value.arguments) or []), *value.elements]
    rest += [value.state] * (items_of(value.state) is None)
    return parts + [(str(i), part) for i, part in enumerate(rest)], False


def _key_text(key: Any) -> str:
    plain = (str, int, float, bytes, type(None))
    parts = key if isinstance(key, tuple) else (key,)
    is_short = len(parts) <= 16 and not any(isinstance(p, int) and abs(p) >> 128 for p in parts)
    return str(key)[:_LONGEST_KEY] if is_short and all(isinstance(p, plain) for p in parts) else "?"


def _tensor_call(value: Any) -> Object | None:
    """Gives the call that makes the tensor itself, if this is one, a Parameter or a subclass."""
    for _ in range(3):
        if not isinstance(value, Object) or not isinstance(value.arguments, tuple):
            return None
        maker, arguments = value.maker, value.arguments
        if maker in _REBUILDS:
            return value
        if maker.startswith("torch._utils._rebuild_parameter") and arguments:
            value = arguments[0]
        elif maker == "torch._tensor._rebuild_from_type_v2" and len(arguments) > 2:
            value = Object(
                arguments[0].text if isinstance(arguments[0], Name) else "", arguments[2]
            )
        else:
            return None
    return None
