"""The C for each elementwise primitive. The same templates work for scalars and vectors."""

from keras_gpubackend.codegen import functions
from keras_gpubackend.codegen.source import Expr, Source, ctype, literal, splat
from keras_gpubackend.ir import PRIMITIVES, dtypes

# {0} and {1} are the operands, {t} their type, {u} the unsigned type of that width and {top} its top bit.
COMMON = {
    "store": "{0}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
FLOAT = COMMON | {
    "neg": "-{0}",
    "abs": "as_{t}(as_{u}({0}) & 0x7fffffffu)",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "div": "{0} / {1}",
    "rem": "fmod({0}, {1})",
    "round": "rint({0})",
    "rsqrt": "1.0f / sqrt({0})",
    "lgamma": "lgamma({0} < -3e38f ? -{0} : {0})",  # Mesa gives -inf for -inf.
    "max": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",  # fmax would lose a NaN.
    "min": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
}
DOUBLE = FLOAT | {
    "abs": "fabs({0})",
    "mul": "multiply_doubles({0}, {1})",
    "logistic": "1.0 / (1.0 + exp(-{0}))",
    "lgamma": "lgamma({0} < -1.7e308 ? -{0} : {0})",
}
INTEGER = COMMON | {  # Signed overflow is undefined in C, so arithmetic is unsigned.
    "neg": "as_{t}(0u - as_{u}({0}))",
    "abs": "{0} < ({t})(0) ? as_{t}(0u - as_{u}({0})) : {0}",
    "add": "as_{t}(as_{u}({0}) + as_{u}({1}))",
    "sub": "as_{t}(as_{u}({0}) - as_{u}({1}))",
    "mul": "as_{t}(as_{u}({0}) * as_{u}({1}))",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "not": "~{0}",
    "shift_left": "as_{u}({1}) > {top}u ? ({t})(0) : as_{t}(as_{u}({0}) << (as_{u}({1}) & {top}u))",
    "shift_right": "as_{u}({1}) > {top}u ? {0} >> {top} >> 1 : {0} >> ({1} & ({t})({top}))",
}
BOOL = COMMON | {
    "not": "!{0}",
    "max": "{0} | {1}",
    "min": "{0} & {1}",
    "lt": "!{0} & {1}",
    "le": "!{0} | {1}",
}
THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def emit(source: Source, op: str, dtype: str, *operands: Expr) -> Expr:
    """Apply `op`, whose result has `dtype`."""
    width = max(x.width for x in operands)
    if width > 1 and source.dialect.lanewise:
        lanes = zip(*(source.lanes(x, width) for x in operands))
        return source.packed([emit(source, op, dtype, *each) for each in lanes])
    if op == "select":
        condition, on_true, on_false = operands
        return source.let(f"{condition} ? {splat(on_true, width)} : {splat(on_false, width)}", dtype, width)
    is_clamp = op in ("max", "min") and dtype in dtypes.FLOATS and operands[1] in source.nonzero_constants
    if is_clamp and source.dialect.selects_bounds:  # A zero is excluded because it has two signs.
        x, bound = (splat(x, width) for x in operands)  # This also propagates NaN, in one instruction.
        return source.let(f"{bound} {'>' if op == 'max' else '<'} {x} ? {bound} : {x}", dtype, width)
    operands = tuple(splat(x, width) for x in operands)
    x = operands[0]
    if op in ("cast", "bitcast"):
        return (_cast if op == "cast" else _bitcast)(source, x, dtype)
    if x.dtype == "float64":  # Use the driver's math functions, since ours have only float32 precision.
        return source.let(_format(DOUBLE, op, operands), dtype)
    if op in functions.FUNCTIONS:
        return rounded(source, source.call(op, dtype, x))
    if op in source.dialect.ops and dtype in dtypes.FLOATS:
        source.define(*source.dialect.ops[op])
        lanes = zip(*(source.lanes(operand, width) for operand in operands))
        results = [source.let(f"own_{op}({', '.join(map(str, lane))})", dtype) for lane in lanes]
        return rounded(source, source.packed(results) if width > 1 else results[0])
    if op in ("threefry", "threefry_left"):
        a, b = _threefry(source, *operands)
        return source.let(f"{a} ^ {b}" if op == "threefry" else f"{a}", "uint32", a.width)
    if PRIMITIVES[op].divides and dtype in dtypes.INTEGERS:
        text = _integer_division(source, op, *operands)
    elif op == "div" and not source.target.profile.exact_division:
        text = _nearest_quotient(source, *operands)
    elif op == "mul" and dtype in dtypes.FLOATS:
        text = source.dialect.multiply.format(*operands)
    else:
        table = FLOAT if x.dtype in dtypes.FLOATS else BOOL if x.dtype == "bool" else INTEGER
        text = _format(table, op, operands)
    result = source.let(_wrapped(text, dtype, width), dtype, width)
    return result if PRIMITIVES[op].exact else rounded(source, result)


def _format(table: dict[str, str], op: str, operands: tuple[Expr, ...]) -> str:
    """Fill in the template for `op`. An op that is not in the table is a call to a built-in function."""
    x, template = operands[0], table.get(op) or f"{op}({', '.join(['{}'] * len(operands))})"
    bits = 64 if x.dtype in dtypes.TYPES_64_BIT else 32
    return template.format(*operands, t=x.ctype, u=ctype(f"uint{bits}", x.width), top=bits - 1)


def rounded(source: Source, x: Expr) -> Expr:
    """Round to a narrow float after every op, so that a value is the same whether it is stored or fused."""
    if x.dtype not in functions.NARROW_FLOATS:
        return x
    if x.width > 1 and source.dialect.lanewise:
        return source.packed([rounded(source, one) for one in source.lanes(x, x.width)])
    bits = source.call(f"to_{x.dtype}", "uint32", x)
    result = source.call(f"from_{x.dtype}", x.dtype, bits)
    source.scopes[-1]["bits", result] = bits
    return result


def _wrapped(text: str, dtype: str, width: int) -> str:
    """Wrap a 32-bit result around to the range of a narrower integer type."""
    unused_bits = 32 - 8 * dtypes.NUMPY[dtype].itemsize
    if dtype not in dtypes.INTEGERS or unused_bits <= 0:
        return text
    return f"as_{ctype(dtype, width)}(as_{ctype('uint32', width)}({text}) << {unused_bits}) >> {unused_bits}"


def _nearest_quotient(source: Source, a: Expr, b: Expr) -> str:
    """OpenCL lets a quotient be 2.5 ulp off, so that 6 / 3 may be below 2. One Newton step corrects it."""

    def let(text: str) -> Expr:
        return source.let(text, "float32", a.width)

    def masked(x: Expr, bits: str) -> Expr:
        return let(f"as_{a.ctype}(as_{ctype('uint32', a.width)}({x}) & {bits})")

    quotient = let(f"{a} / {b}")
    if source.dialect.fast_fma:
        remainder = f"fma(-{quotient}, {b}, {a})"
    else:  # `fma` may be emulated, but products of 12-bit halves are exact without it.
        highs = [masked(x, "0xfffff000u") for x in (quotient, b)]
        left, right = ((high, let(f"{x} - {high}")) for x, high in zip((quotient, b), highs))
        remainder = f"({a}{''.join(f' - {x} * {y}' for x in left for y in right)})"
    correction = let(f"{remainder} / {b}")
    # Ignore a correction above 2^-20 of the quotient: it comes from an overflow, a flushed denormal or a NaN.
    abs_correction, abs_quotient = (masked(x, "0x7fffffffu") for x in (correction, quotient))
    return f"{abs_correction} < {abs_quotient} * 9.53674316e-7f ? {quotient} + {correction} : {quotient}"


def _integer_division(source: Source, op: str, a: Expr, b: Expr) -> str:
    """Divide integers. A CPU traps on x / 0 and on INT_MIN / -1, so neither is ever executed."""
    zero, one = literal(0, a.dtype, a.width), literal(1, a.dtype, a.width)
    signed = a.dtype in dtypes.SIGNED
    safe = source.let(f"({b} == {zero}){f' | ({b} == -{one})' * signed} ? {one} : {b}", a.dtype, a.width)
    if op == "rem":
        return f"{a} % {safe}"
    negated = f"{b} == -{one} ? {emit(source, 'neg', a.dtype, a)} : " if signed else ""
    return f"{b} == {zero} ? {zero} : {negated}{a} / {safe}"


def _cast(source: Source, x: Expr, dtype: str) -> Expr:
    width, element = x.width, ctype(dtype)
    if dtype == "bool":
        return source.let(f"{x} != {literal(0, x.dtype, width)}", dtype, width)
    if x.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS:
        (low, high), real = dtypes.extremes(dtype), dtypes.working_float(x.dtype)
        bottom, top = literal(float(low), real), literal(float(high + 1), real)  # Both are exact.
        inside = f"({x} > {bottom}) & ({x} < {top}) ? {x} : {literal(0, real, width)}"
        text = f"{x} >= {top} ? {literal(high, dtype, width)} : {source.convert(inside, element, width)}"
        return source.let(f"{x} <= {bottom} ? {literal(low, dtype, width)} : {text}", dtype, width)
    text = f"-{x}" if x.dtype == "bool" and width > 1 else x.text
    text = text if ctype(x.dtype) == element else source.convert(text, element, width)
    return rounded(source, source.let(_wrapped(text, dtype, width), dtype, width))


def _bitcast(source: Source, x: Expr, dtype: str) -> Expr:
    if x.dtype in functions.NARROW_FLOATS:
        x = source.call(f"to_{x.dtype}", "uint32", x)
    if dtype in functions.NARROW_FLOATS:
        mask = 2 ** (8 * dtypes.NUMPY[dtype].itemsize) - 1
        bits = source.let(f"as_{ctype('uint32', x.width)}({x}) & {mask}u", "uint32", x.width)
        return source.call(f"from_{dtype}", dtype, bits)
    return source.let(_wrapped(f"as_{ctype(dtype, x.width)}({x})", dtype, x.width), dtype, x.width)


def _threefry(source: Source, key0: Expr, key1: Expr, counter: Expr) -> tuple[Expr, Expr]:
    keys = key0, key1, source.let(f"{key0} ^ {key1} ^ 0x1bd11bdau", "uint32", key0.width)
    a, b = source.mutable(key0), source.mutable(counter._replace(text=f"{counter} + {key1}"))
    for block in range(1, 6):
        for rotation in THREEFRY_ROTATIONS[(block - 1) % 2]:
            source.accumulate(a, b)
            source.assign(b, f"({b} << {rotation} | {b} >> {32 - rotation}) ^ {a}")
        source.accumulate(a, keys[block % 3])
        source.accumulate(b, f"{keys[(block + 1) % 3]} + {block}u")
    return a, b
