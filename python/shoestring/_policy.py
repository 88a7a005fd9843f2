"""Choosing how each tensor is coded, for those who need a particular method."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shoestring import _core
from shoestring._arguments import Roles, count, dtype_name, role_names, text_of
from shoestring._arrays import Arrays, base_to_core, to_core
from shoestring._errors import Error

PolicyLike: TypeAlias = "Policy | str"


class Choice(NamedTuple):
    """A tensor's recipe, and the size of its values' codes alone over its own."""

    recipe: str
    ratio: float


class Policy:
    """One recipe for all tensors, such as "fp16" or "topk(0.01)+signsplit8".

    Wherever a policy is taken, the text of a recipe will do. Policies are immutable, and pickle.
    """

    def __init__(self, recipe: str = "auto") -> None:
        if not isinstance(recipe, str):
            raise Error(f"a policy is a recipe in text or a Policy, not {type(recipe).__name__}")
        self._define(_core.Policy(text_of(recipe)), recipe)

    def choose(
        self,
        key: str | int,
        shape: Sequence[int],
        dtype: Any = "float32",
        role: str | None = None,
    ) -> Choice:
        """Says which branch a tensor of this name or position takes.

        With no role, `ByRole` takes its default. Packing may still send a tensor exactly: a scalar,
        a running statistic, or one that the codec would not shrink.

        Raises:
            Error: The policy has no entry for it, and no default.
        """
        position = None if isinstance(key, str) else count("a tensor's position", key)
        lengths = [count(f"an axis of tensor {key!r}", length) for length in shape]
        name = dtype_name(dtype)
        return Choice(*self._policy.choose(text_of(key), lengths, name, role, position))

    def estimate(
        self, tensors: Arrays, base: Arrays | None = None, *, roles: Roles | None = None
    ) -> int:
        """Gives the size of a packet with no extras, from dtypes and shapes alone.

        It is exact for value codecs without a selection, unless a tensor is unchanged, tied or not
        finite. It errs a little high for top-k, and counts tensors that are left to "auto",
        "lossless" or "nonzero" at their own size. It is no bound.
        """
        return self._policy.estimate(to_core(tensors), base_to_core(base), role_names(roles))

    def _define(self, policy: _core.Policy, *arguments: Any) -> None:
        self._policy, self._arguments = policy, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._arguments))})"


class BySize(Policy):
    """`less` for tensors of fewer than `threshold` elements, and `greater_equal` for the others."""

    def __init__(self, threshold: int, less: PolicyLike, greater_equal: PolicyLike) -> None:
        branches = _branch("less", less), _branch("greater_equal", greater_equal)
        policy = _core.Policy.by_size(count("threshold", threshold), *branches)
        self._define(policy, threshold, less, greater_equal)


class ByRole(Policy):
    """A policy for each role, as in `ByRole(gradient="uniform8", default="fp16")`."""

    def __init__(
        self,
        roles: Mapping[str, PolicyLike] | None = None,
        default: PolicyLike = "auto",
        **more: PolicyLike,
    ) -> None:
        if not isinstance(roles, Mapping | None):
            raise Error(f"ByRole takes a mapping or keywords, not {type(roles).__name__}")
        given = {**(roles or {}), **more}
        branches = {text_of(role): _branch(role, policy) for role, policy in given.items()}
        self._define(_core.Policy.by_role(branches, _branch("default", default)), given, default)


class ByName(Policy):
    """A policy for each name or glob, or in a list for each position.

    A tensor's own name comes first, and then the first glob that matches it. A tensor that matches
    nothing takes `default`, and is an error if there is none.
    """

    def __init__(
        self,
        names: Mapping[str, PolicyLike] | Mapping[int, PolicyLike] | Sequence[PolicyLike],
        default: "PolicyLike | None" = None,
    ) -> None:
        otherwise = None if default is None else _branch("default", default)
        if isinstance(names, Mapping):
            for name in names:
                if not isinstance(name, str | numbers.Integral):
                    raise Error(f"ByName takes names, globs or positions as keys, not {name!r}")
            pairs = [(text_of(name), _branch(name, policy)) for name, policy in names.items()]
            self._define(_core.Policy.by_name(pairs, otherwise), dict(names.items()), default)
        elif isinstance(names, Sequence) and not isinstance(names, str | bytes):
            branches = [_branch(position, policy) for position, policy in enumerate(names)]
            self._define(_core.Policy.by_position(branches, otherwise), list(names), default)
        else:
            raise Error(f"ByName takes a mapping or a list, not {type(names).__name__}")


class Indices(Policy):
    """Just the elements at these flat, strictly ascending positions, with a value codec."""

    def __init__(self, positions: Any, codec: str = "raw") -> None:
        array = np.asarray(positions.cpu() if hasattr(positions, "cpu") else positions)
        if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
            raise Error(
                "indices must be a vector of whole numbers from 0; flatnonzero gives a mask's"
            )
        array = array.astype(np.uint64)
        self._define(_core.Policy.at_indices(array, text_of(codec)), array, codec)


def policy_to_core(policy: "PolicyLike | None") -> _core.Policy:
    """Takes None as "auto"."""
    if not isinstance(policy, Policy):
        policy = Policy() if policy is None else Policy(policy)
    return policy._policy


@contextmanager
def _at(place: object) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{place!r}: {error}") from None


def _branch(place: object, policy: PolicyLike) -> _core.Policy:
    with _at(place):
        return policy_to_core(policy if isinstance(policy, Policy) else Policy(policy))
