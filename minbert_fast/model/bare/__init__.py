"""Opens the commonest models without transformers, whose import takes longer than all the rest.

Whatever is not recognised here raises `Unrecognised`. transformers then loads it, or names its
fault, and the results are the same.
"""


class Unrecognised(AttributeError):
    pass


def require(condition: object) -> None:
    if not condition:
        raise Unrecognised
