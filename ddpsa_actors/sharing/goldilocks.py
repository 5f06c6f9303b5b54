"""The field of 2^64 - 2^32 + 1 elements, in which PINE works: its products, and polynomials over its roots of unity."""

import operator
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, repeat

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.sharing.rings import PrimeField, wide_product

Q = 2**64 - 2**32 + 1
_GENERATOR = pow(7, 2**32 - 1, Q)
"""Its order is 2^32."""
_FLOAT_BITS = 53
_BABY_STEPS = 64


class Goldilocks(PrimeField):
    modulus = Q
    _PRIME = np.uint64(Q)
    _GAP = np.uint64(2**32 - 1)

    def multiply(self, left: Words, right: Words) -> Words:
        """Multiplies element by element. In this field 2^64 is 2^32 - 1, and 2^96 is -1."""
        high, low = wide_product(left, right)
        return self.add(self.subtract(self.reduce(low), high >> np.uint64(32)), (high & self._GAP) * self._GAP)

    def dot(self, left: Words, right: Words) -> Words:
        """Returns the product of two matrices. Each is cut into digits so short that BLAS multiplies them exactly."""
        width = (_FLOAT_BITS - len(right).bit_length()) // 2
        left_digits, right_digits = self._digits(left, width), self._digits(right, width)
        by_place = np.zeros((len(left_digits) + len(right_digits) - 1, len(left), right.shape[1]), np.int64)
        for place, digit in enumerate(left_digits):
            by_place[place : place + len(right_digits)] += (digit @ right_digits).astype(np.int64)
        product, *lower = self.from_signed(by_place)[::-1]
        for each in lower:
            product = self.add(self.scale(product, 1 << width), each)
        return product

    def _digits(self, elements: Words, width: int) -> Floats:
        """Returns [places, ...] digits, lowest first. Only the highest has a sign, and small elements have just one."""
        signed = self.to_signed(elements)
        places = max(1, -(-max(int(signed.max()), -int(signed.min())).bit_length() // width))
        digits = np.empty((places, *signed.shape))
        for place in range(places - 1):
            digits[place] = signed & ((1 << width) - 1)
            signed >>= width
        digits[-1] = signed
        return digits


FIELD = Goldilocks()


def words(numbers: Sequence[int] | Sequence[Sequence[int]]) -> Words:
    return np.array(numbers, np.uint64)


def _times(one: int, other: int) -> int:
    return one * other % Q


def _first_powers(base: int, count: int) -> list[int]:
    return list(accumulate(repeat(base, count - 1), _times, initial=1))


def powers(base: int, count: int) -> Words:
    """Returns base^0, base^1 and so on, as the products of two short lists."""
    giant_steps = _first_powers(pow(base, _BABY_STEPS, Q), -(-count // _BABY_STEPS))
    return FIELD.multiply(words(giant_steps)[:, None], words(_first_powers(base, _BABY_STEPS))).ravel()[:count]


@cache
def roots_of_unity(order: int) -> list[int]:
    """Returns w^0, w^1 and so on, for the w of that order, which is a power of two."""
    return _first_powers(pow(_GENERATOR, 2**32 // order, Q), order)


def inner(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(map(operator.mul, one, other)) % Q


def value_at(coefficients: Sequence[int], point: int) -> int:
    return inner(coefficients, _first_powers(point, len(coefficients)))


def lagrange_weights(order: int, point: int) -> list[int]:
    """Returns the weights that take a polynomial's values at the roots of unity to its value at another point."""
    roots = roots_of_unity(order)
    gaps = [point - root for root in roots]
    before = accumulate(gaps[:-1], _times, initial=pow(order, -1, Q))
    after = list(accumulate(gaps[:0:-1], _times, initial=1))[::-1]
    return [root * early * late % Q for root, early, late in zip(roots, before, after, strict=True)]


def sum_of_products(gram: Words) -> list[int]:
    """Returns the 2P - 1 coefficients of the sum of f_j g_j, where gram[k, l] is the sum of f_j(w^k) g_j(w^l).

    In the Lagrange basis, L_k L_l is (x^P - 1) / P times a sum of L_k and L_l, and L_k^2 has coefficients in closed
    form. So two transforms of length P do, however many polynomials there are.
    """
    order = len(gram)
    crossed = FIELD.total(FIELD.multiply(FIELD.add(gram, gram.T), _reciprocal_gaps(order)))
    of_squares, of_others = (_transform(each.tolist()) for each in (gram.diagonal(), crossed))
    scale = pow(order, -2, Q)
    return [
        (min(n + 1, 2 * order - 1 - n) * of_squares[-n % order] + (-1 if n < order else 1) * of_others[-n % order])
        * scale
        % Q
        for n in range(2 * order - 1)
    ]


@cache
def _reciprocal_gaps(order: int) -> Words:
    """Returns 1 / (w^(k - l) - 1) at [l, k], with zeros on the diagonal."""
    reciprocals = words([0, *(pow(root - 1, -1, Q) for root in roots_of_unity(order)[1:])])
    return reciprocals[np.arange(order) - np.arange(order)[:, None]]


def _transform(values: list[int]) -> list[int]:
    """Returns the sums of values[k] w^(k n) for each n, by the fast Fourier transform. They are not reduced."""
    if len(values) <= 2:
        return values if len(values) == 1 else [values[0] + values[1], values[0] - values[1]]
    even, odd = _transform(values[::2]), list(map(_times, _transform(values[1::2]), roots_of_unity(len(values))))
    return [*map(operator.add, even, odd), *map(operator.sub, even, odd)]
