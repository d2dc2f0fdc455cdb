"""C for a CPU's integer dot products: each lane adds up the products of the four signed bytes of two words.

The instruction is chosen when the kernel is built, so an exported file runs on any CPU. PoCL often compiles
for an older model than it runs on, so our driver defines HOST_FEATURE for what the operating system reports.

VNNI takes one operand as unsigned. There `biased` adds 128 to each byte of a, and `add_excess` sums what that
adds to a result. Elsewhere both do nothing.
"""

from string import Template

_DEFINITIONS = Template("""#if defined(__AVX512VL__) && (defined(HOST_AVX512_VNNI) || defined(__AVX512VNNI__))
#define VNNI_$width "vpdpbusd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b)
#elif defined(__AVX2__) && $width <= 8 && (defined(HOST_AVX_VNNI) || defined(__AVXVNNI__))
#define VNNI_$width "%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(a), "x"(b)
#endif
$prefix int$width add_dots_x$width(int$width total, int$width a, int$width b) {
#if defined(VNNI_$width)
  __asm__(VNNI_$width);
#elif defined(__aarch64__) && $width == 4 && (defined(HOST_ASIMDDP) || defined(__ARM_FEATURE_DOTPROD))
  // This encodes sdot, since LLVM 15 will not assemble it for a CPU that lacks it.
  __asm__(".irp n,$registers\\n.set .Lnumber_v\\\\n, \\\\n\\n.endr\\n"
    ".inst 0x4e809400 | .Lnumber_%0 | (.Lnumber_%1 << 5) | (.Lnumber_%2 << 16)"
    : "+w"(total) : "w"(a), "w"(b));
#elif defined(__clang__) && defined($extension)
  typedef short shorts __attribute__((vector_size(4 * $width)));
  shorts x = __builtin_astype(a, shorts), y = __builtin_astype(b, shorts);
  total += __builtin_astype(__builtin_ia32_pmaddwd$bits(x << 8 >> 8, y << 8 >> 8), int$width);
  total += __builtin_astype(__builtin_ia32_pmaddwd$bits(x >> 8, y >> 8), int$width);
#else
  for (int bits = 0; bits < 32; bits += 8)
    total += (as_int$width(as_uint$width(a) << bits) >> 24) * (as_int$width(as_uint$width(b) << bits) >> 24);
#endif
  return total;
}
#if defined(VNNI_$width)
#define biased_x$width(a) ((a) ^ as_int(0x80808080u))
#define add_excess_x$width(total, b) add_dots_x$width(total, biased_x$width((int$width)(0)), b)
#else
#define biased_x$width(a) (a)
#define add_excess_x$width(total, b) (total)
#endif""")
WIDTHS = {4: "__SSE2__", 8: "__AVX2__", 16: "__AVX512BW__"}  # Each with the extension that has its pmaddwd.


def definitions(width: int) -> str:
    """Define add_dots_xN(total, a, b), biased_xN(a) and add_excess_xN(total, b), for N lanes."""
    prefix = f"__attribute__((always_inline, min_vector_width({32 * width})))"
    fields = {"bits": 32 * width, "extension": WIDTHS[width], "registers": ",".join(map(str, range(32)))}
    return _DEFINITIONS.substitute(fields, width=width, prefix=prefix)
