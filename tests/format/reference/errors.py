"""The ways in which a reader refuses."""


class Refused(Exception):
    """Its message is the rule that was broken."""


class Corrupt(Refused):
    pass


class Unsupported(Refused):
    pass


class WrongBase(Refused):
    pass


class Unspecified(Exception):
    """No encoder writes this, and a reader may give any bits for it."""


def require(condition, rule, otherwise=Corrupt):
    if not condition:
        raise otherwise(rule)
