"""C helper functions for any vector width: math functions, and conversions of floats narrower than 32 bits.

The drivers' math functions are slow on CPUs, and some overflow internally on GPUs (Mali's tanh). Ours have no
branches, and their relative error is below 4e-7. The coefficients are minimax fits.
"""

import functools
from string import Template

# Exponent bits, mantissa bits, and whether the type has infinities.
NARROW_FLOATS = {
    "float16": (5, 10, True),
    "bfloat16": (8, 7, True),
    "float8_e5m2": (5, 2, True),
    "float8_e4m3fn": (4, 3, False),
}


def suffix(width: int) -> str:
    return str(width) if width > 1 else ""


def _polynomial(x: str, *coefficients: float) -> str:
    first, *rest = coefficients
    return f"({first!r}f + {x} * {_polynomial(x, *rest)})" if rest else f"{first!r}f"


def _saturating(limit: float, numerator: tuple[float, ...], denominator: tuple[float, ...]) -> str:
    """Return the body of an odd rational function that is exactly 1 beyond `limit`."""
    return f"""
  $float s = x * x;
  $float y = x * {_polynomial("s", *numerator)} / {_polynomial("s", *denominator)};
  y = (x > {limit}f) | (y > 1.0f) & (x > 0.0f) ? ($float)(1.0f) : y;
  return (x < -{limit}f) | (y < -1.0f) & (x < 0.0f) ? ($float)(-1.0f) : y;"""


# Adding 1.5 * 2^23 rounds to a whole number, which is then in the low bits. Results below the normal
# range are flushed to zero, as most GPUs would.
_EXP = f"""
  $float t = x * 1.44269504f + 12582912.0f;
  $float n = t - 12582912.0f;
  $float r = x - n * 0.693359375f;
  r = r + n * 2.12194440e-4f;
  $float p = {_polynomial("r", 1.0, 1.0, 0.5, 0.166665767, 0.0416664644, 0.00836322061, 0.00139337096)};
  $float y = as_$float(as_$uint(p) + (as_$uint(t) << 23));
  y = x < -87.3365f ? ($float)(0.0f) : y;
  return x <= 88.72283f ? y : x + as_float(0x7f800000u);"""

_TANH = _saturating(
    9.0,
    (1.0, 0.133810279, 0.00349559068, 2.06091212e-05, 1.33547092e-08),
    (1.0, 0.467143435, 0.0258769921, 0.000328563886, 7.77657913e-07),
)
_ERF = _saturating(
    3.9,
    (1.12837915, 0.189667379, 0.052668157, 0.00373837004, 0.000285062763, 2.06646939e-06),
    (1.0, 0.50142112, 0.113819188, 0.0149143251, 0.00115738202, 3.82700101e-05),
)

# A population count that adds adjacent bits, pairs and nibbles. The multiplication adds up the four bytes.
_COUNT_BY_HALVES = """
  x = x - (x >> 1 & 0x55555555u);
  x = (x & 0x33333333u) + (x >> 2 & 0x33333333u);
  return ((x + (x >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24;"""
_COUNT = f"""
#if defined(CL_VERSION_1_0) && __OPENCL_C_VERSION__ < 120{_COUNT_BY_HALVES}
#else
  return popcount(x);
#endif"""

# For each function: its result's type, its parameter's type, its body and the functions that it calls.
FUNCTIONS: dict[str, tuple[str, str, str, tuple[str, ...]]] = {
    "count_bits": ("uint", "uint", _COUNT, ()),
    "count_bits_by_halves": ("uint", "uint", _COUNT_BY_HALVES, ()),
    "exp": ("float", "float", _EXP, ()),
    "logistic": ("float", "float", "\n  return 1.0f / (1.0f + exp_x$width(-x));", ("exp",)),
    "tanh": ("float", "float", _TANH, ()),
    "erf": ("float", "float", _ERF, ()),
}


def _conversions(exponent: int, mantissa: int, has_infinity: bool) -> tuple[str, str]:
    """Return two function bodies: from the narrow type's bits to float, and back with rounding to nearest."""
    bits, dropped, bias = exponent + mantissa, 23 - mantissa, 2 ** (exponent - 1) - 1
    rebias, nan = (127 - bias) << 23, 2**bits - 1
    overflow = nan - (2**mantissa - 1) * has_infinity
    if not rebias:  # bfloat16 is the upper half of a float32.
        narrow = """
  $uint a = as_$uint(x);
  return x != x ? ($uint)(0x7fc0u) : (a + 0x7fffu + (a >> 16 & 1u)) >> 16;"""
        return "\n  return as_$float(x << 16);", narrow
    # Adding `unit` to a subnormal of the narrow type leaves its rounded mantissa in the low bits.
    unit = f"{(128 - bias + dropped) << 23}u"
    widen = f"""
  $uint a = x & {nan}u;
  $uint y = a >= {overflow}u ? a << {dropped} | 0x7f800000u : (a << {dropped}) + {rebias}u;
  y = a < {2**mantissa}u ? as_$uint(as_$float(a + {unit}) - as_float({unit})) : y;
  return as_$float(y | x >> {bits} << 31);"""
    narrow = f"""
  $uint a = as_$uint(x) & 0x7fffffffu;
  $uint y = (a - {rebias}u + {2 ** (dropped - 1) - 1}u + (a >> {dropped} & 1u)) >> {dropped};
  y = a < {rebias + 2**23}u ? as_$uint(as_$float(a) + as_float({unit})) - {unit} : y;
  y = y > {overflow}u ? ($uint)({overflow}u) : y;
  return (a > 0x7f800000u ? ($uint)({nan}u) : y) | as_$uint(x) >> 31 << {bits};"""
    return widen, narrow


for _dtype, _format in NARROW_FLOATS.items():
    _widen, _narrow = _conversions(*_format)
    FUNCTIONS[f"from_{_dtype}"] = ("float", "uint", _widen, ())
    FUNCTIONS[f"to_{_dtype}"] = ("uint", "float", _narrow, ())


@functools.cache
def definitions(name: str, width: int) -> tuple[str, ...]:
    """Return the C for `name`_x`width`, preceded by that of the functions that it calls."""
    result, parameter, body, callees = FUNCTIONS[name]
    text = Template(f"${result} {name}_x{width}(${parameter} x) {{{body}\n}}")
    types = {element: element + suffix(width) for element in ("float", "uint")}
    called = [definition for callee in callees for definition in definitions(callee, width)]
    return *called, text.substitute(types, width=width)


def defined_as(name: str, body: str) -> str:
    """Return the C for `name`_x1, with a dialect's own `body`."""
    result, parameter, *_ = FUNCTIONS[name]
    return f"{result} {name}_x1({parameter} x) {{{body}\n}}"
