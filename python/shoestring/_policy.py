"""Choosing how each tensor is coded, for those who need a particular method."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shoestring import _core
from shoestring._arguments import Roles, count, dtype_name, role_names, text_of
from shoestring._arrays import Arrays, to_core
from shoestring._base import AnyBase, open_base
from shoestring._errors import Error

PolicyLike: TypeAlias = "Policy | str"


class Choice(NamedTuple):
    """What a policy chooses for one tensor.

    Attributes:
        recipe: The recipe, as text.
        ratio: The size of the values' codes as a share of the tensor's own size, without headers or
            positions. So it is 0.25 for 8-bit codes of float32.

    Examples:
        >>> import shoestring
        >>> shoestring.Policy("uniform8").choose("w", (300, 200))
        Choice(recipe='uniform8', ratio=0.25)
    """

    recipe: str
    ratio: float


class Policy:
    """A policy that gives all tensors the same recipe. It is the base class of all policies.

    Wherever a policy is expected, you may give the text of a recipe instead. Policies are
    immutable, and they pickle.

    Args:
        recipe: A codec such as `"fp16"`, a selection such as `"topk(0.01)"`, or both, as in
            `"topk(0.01)+signsplit8"`. With `"auto"`, shoestring chooses how to meet the budget.

    Raises:
        Error: The text is not a recipe.

    Examples:
        >>> import numpy as np, shoestring
        >>> tensors = {"w": np.linspace(-1, 1, 1000, dtype=np.float32)}
        >>> policy = shoestring.Policy("fp16")
        >>> policy.choose("w", (1000,)).ratio
        0.5
        >>> policy.estimate(tensors) == len(shoestring.pack(tensors, policy=policy))
        True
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
        """Says which recipe the policy gives to a tensor.

        Packing may still send that tensor exactly: if it is a scalar or a running statistic, for
        instance, or if the codec would not shrink it.

        Args:
            key: The tensor's name, or its position in a list.
            shape: Its shape.
            dtype: Its dtype.
            role: Its role. With None, `ByRole` takes its default branch.

        Returns:
            The recipe, and the share of the tensor's size that its codes take.

        Raises:
            Error: The policy has no entry for the tensor, and no default.
        """
        position = None if isinstance(key, str) else count("a tensor's position", key)
        lengths = [count(f"an axis of tensor {key!r}", length) for length in shape]
        name = dtype_name(dtype)
        return Choice(*self._policy.choose(text_of(key), lengths, name, role, position))

    def estimate(self, tensors: Arrays, base: AnyBase = None, *, roles: Roles | None = None) -> int:
        """Predicts the size of a packet from dtypes and shapes alone, before anything is coded.

        The result is exact for codecs with no selection, unless a tensor is unchanged, tied or not
        finite. It is a little high for top-k. Tensors with the recipe "auto", "lossless" or
        "nonzero" count at their own size.

        It is not an upper bound. `fp16(scaled)` takes a byte more, and global top-k is counted as
        if it fell evenly on all tensors.

        Args:
            tensors: As for `pack`.
            base: As for `pack`.
            roles: As for `pack`.

        Returns:
            The bytes of a packet with no extras.
        """
        return self._policy.estimate(to_core(tensors), open_base(base), role_names(roles))

    def _define(self, policy: _core.Policy, *arguments: Any) -> None:
        self._policy, self._arguments = policy, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._arguments))})"


class BySize(Policy):
    """A policy that chooses by a tensor's number of elements.

    Args:
        threshold: The number of elements from which a tensor counts as large.
        less: The recipe or policy for smaller tensors.
        greater_equal: The recipe or policy for the others.

    Examples:
        >>> import shoestring
        >>> policy = shoestring.BySize(1000, less="fp16", greater_equal="uniform8")
        >>> policy.choose("bias", (300,)).recipe, policy.choose("weight", (300, 200)).recipe
        ('fp16', 'uniform8')
    """

    def __init__(self, threshold: int, less: PolicyLike, greater_equal: PolicyLike) -> None:
        branches = _branch("less", less), _branch("greater_equal", greater_equal)
        policy = _core.Policy.by_size(count("threshold", threshold), *branches)
        self._define(policy, threshold, less, greater_equal)


class ByRole(Policy):
    """A policy that chooses by a tensor's role.

    Args:
        roles: A mapping from roles to recipes or policies.
        default: The recipe or policy for all other roles.
        **more: Further roles, as keywords.

    Raises:
        Error: A role is unknown.

    Examples:
        >>> import shoestring
        >>> policy = shoestring.ByRole(gradient="uniform8", default="fp16")
        >>> policy.choose("w", (300, 200), role="gradient").recipe
        'uniform8'
    """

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
    """A policy that chooses by a tensor's name, or by its position in a list.

    A tensor takes the entry with its own name if there is one, and else the first glob that
    matches. To catch typing mistakes, packing fails if a key matches no tensor.

    Args:
        names: A mapping from names or globs to recipes or policies. For a list of tensors, give a
            mapping from positions, or a list.
        default: The recipe or policy for a tensor that matches nothing. With None, such a tensor
            makes packing fail.

    Examples:
        >>> import shoestring
        >>> policy = shoestring.ByName({"*.bias": "raw"}, default="uniform8")
        >>> policy.choose("fc.bias", (300,)).recipe, policy.choose("fc.weight", (300, 200)).recipe
        ('raw', 'uniform8')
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
    """A policy that sends only the elements at the positions that you list.

    The other elements decode as their base, or as zero if there is no base.

    Args:
        positions: A vector of positions in the flattened tensor, strictly ascending.
        codec: The codec for the values at those positions, such as `"fp16"`.

    Raises:
        Error: The positions are not whole numbers that ascend from 0 or more.

    Examples:
        >>> import numpy as np, shoestring
        >>> packet = shoestring.pack([np.arange(1.0, 6.0)], policy=shoestring.Indices([1, 3]))
        >>> shoestring.unpack(packet)
        [array([0., 2., 0., 4., 0.])]
    """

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
