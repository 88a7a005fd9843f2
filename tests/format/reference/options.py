"""The options of a saved `Sender`: its budget, effort, policy and roles."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

from .errors import Unsupported, require
from .fields import role_name

BUDGETS = [None, "max_bytes", "ratio", "bits", "snr"]
EFFORTS = ["best", "fast"]
RECIPE, INDICES, BY_SIZE, BY_ROLE, BY_NAME, BY_POSITION = range(6)


class Policy(NamedTuple):
    tag: int
    recipe: str | None = None  # docs/reference/codecs.md has its grammar, unchecked here.
    keys: tuple = ()  # indices, a threshold, roles or names
    branches: tuple = ()  # the default last

    def walk(self):
        yield self
        for branch in self.branches:
            yield from branch.walk()


class Options(NamedTuple):
    budget: dict
    effort: str
    policy: Policy
    roles: str | dict


def read_options(fields):
    return Options(
        read_budget(fields), read_effort(fields), read_policy(fields), read_roles(fields)
    )


def read_budget(fields):
    number = fields.u8()
    require(number < len(BUDGETS), "the budget is known", Unsupported)
    match BUDGETS[number]:
        case None:
            return {}
        case "max_bytes":
            return {"max_bytes": fields.unsigned(8)}
        case kind:
            amount = fields.f64()
            require(math.isfinite(amount) and (amount > 0 or kind == "snr"), "a budget is usable")
            return {kind: amount}


def read_effort(fields):
    number = fields.u8()
    require(number < len(EFFORTS), "the effort is known", Unsupported)
    return EFFORTS[number]


def read_roles(fields):
    if number := fields.varint():
        return role_name(number - 1)
    return dict(fields.repeated(lambda: (fields.text(), role_name(fields.varint()))))


def read_policy(fields, depth=0):
    def branch():
        return read_policy(fields, depth + 1)

    require(depth <= 64, "policies nest at most 64 deep")
    tag = fields.u8()
    require(tag <= BY_POSITION, "the kind of policy is known", Unsupported)
    if tag == RECIPE:
        return Policy(tag, fields.text())
    if tag == INDICES:
        return Policy(tag, fields.text(), read_positions(fields))
    if tag == BY_SIZE:
        return Policy(tag, keys=(fields.varint(),), branches=(branch(), branch()))

    count, keys, branches = fields.varint(), [], []
    for _ in range(count):
        if tag != BY_POSITION:
            keys.append(fields.text() if tag == BY_NAME else role_name(fields.varint()))
        branches.append(branch())
    require(tag != BY_NAME or len(set(keys)) == count, "a policy's names are distinct")
    if tag == BY_ROLE or fields.u8():
        branches.append(branch())
    return Policy(tag, keys=tuple(keys), branches=tuple(branches))


def read_positions(fields):
    positions = tuple(accumulate(fields.repeated(fields.varint)))
    require(all(a < b < 2**64 for a, b in pairwise(positions)), "a policy's indices ascend")
    return positions
