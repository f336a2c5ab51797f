"""Every operation that a graph can hold. Each back end spells all of them, or expands them."""

import enum


class Op(enum.Enum):
    __hash__ = object.__hash__  # Enum's own is in Python, and tables are read on every step.

    # Inputs.
    CONST = enum.auto()
    PARAM = enum.auto()
    GRAD = enum.auto()
    STATE = enum.auto()
    INDEX = enum.auto()  # Numbers the parameter's elements.
    NUMBER = enum.auto()  # One of a group's options.
    GLOBAL = enum.auto()  # One number for the whole step, such as the gradient norm.
    # Element-wise.
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()
    POW = enum.auto()
    NEG = enum.auto()
    ABS = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    FLOOR = enum.auto()
    LT = enum.auto()
    LE = enum.auto()
    GT = enum.auto()
    GE = enum.auto()
    EQ = enum.auto()
    NE = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    NOT = enum.auto()
    WHERE = enum.auto()
    TO_FLOAT = enum.auto()
    TO_INT = enum.auto()
    ROUND_TO = enum.auto()  # To the nearest value of a narrower dtype.
    FULL = enum.auto()
    SIGN = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    LERP = enum.auto()
    # On 32 bits.
    IMUL = enum.auto()
    XOR = enum.auto()
    SHR = enum.auto()
    SEED = enum.auto()  # A counter folded into 24 bits, which a float32 coefficient holds.
    IADD = enum.auto()
    IAND = enum.auto()
    SIGN_MASK = enum.auto()  # The highest bit, in all places.
    AS_BITS = enum.auto()  # Of a float32.
    FROM_BITS = enum.auto()
    # On whole tensors.
    IOTA = enum.auto()
    SUM = enum.auto()
    NORM = enum.auto()
    MAX = enum.auto()
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    EVERY_NTH = enum.auto()
    MATMUL = enum.auto()
    ADDMM = enum.auto()
    # Over all parameters. Splitting a program into phases turns it into a global.
    TOTAL = enum.auto()

    __hash__ = object.__hash__  # An enum's own is written in Python, and slow.


class Combine(enum.Enum):
    """How a total joins elements. Each is also the way to join partial totals."""

    SUM = enum.auto()
    NORM = enum.auto()  # Euclidean. Finite if all elements are, however large.
    LARGEST = enum.auto()  # Of the sizes. NaN if any element is.


INPUTS = frozenset({Op.PARAM, Op.GRAD, Op.STATE, Op.INDEX, Op.NUMBER, Op.GLOBAL})
COMPARISONS = frozenset({Op.LT, Op.LE, Op.GT, Op.GE, Op.EQ, Op.NE})
LOGICAL = frozenset({Op.AND, Op.OR, Op.NOT})
HASHING = frozenset({Op.IMUL, Op.IADD, Op.IAND, Op.XOR, Op.SHR, Op.SIGN_MASK})
COMPOSITE = frozenset({Op.SIGN, Op.MAXIMUM, Op.MINIMUM, Op.LERP})
REDUCTIONS = frozenset({Op.SUM, Op.NORM, Op.MAX})
PRODUCTS = frozenset({Op.MATMUL, Op.ADDMM})
SHAPED = REDUCTIONS | PRODUCTS | {Op.IOTA, Op.RESHAPE, Op.PERMUTE, Op.EVERY_NTH}
