"""Moving a path that seldom runs into a function of its own, so that the kernel's own code is the fast path.

A hint such as `__builtin_expect` does not do that, because ptxas lays out the branches again.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator

from keras_gpubackend.codegen.source import Source, ctype, storage_type

DECLARATION = re.compile(r"\b(\w+) (\w+) = ")


@contextlib.contextmanager
def out_of_line(body: Source) -> Iterator[None]:
    """The statements written inside get the kernel's variables by value, so they can only store results.

    They may use neither arrays nor barriers. In a dialect without a `cold_function` they stay where they are.
    """
    start = len(body.lines)
    with body.block():
        yield
    if not body.dialect.cold_function:
        return
    text = "\n".join(body.lines[start:]).strip()
    del body.lines[start:]
    types = {name: kind for kind, name in DECLARATION.findall("\n".join(["int item = ", *body.lines]))}
    types |= {name: ctype(kind) for name, kind, _ in body.scalars.values()}
    for x, name in body.buffers.items():
        types[name] = (
            f"{body.dialect.global_memory}{'const ' * (x not in body.written)}{storage_type(x.dtype)} *"
        )
    used = [name for name in dict.fromkeys(re.findall(r"\w+", text)) if name in types]
    definition = f"({', '.join(f'{types[name]} {name}' for name in used)}) {text}"
    function = f"slow_path_{hashlib.sha256(definition.encode()).hexdigest()[:20]}"
    body.helpers[f"{body.dialect.cold_function}void {function}{definition}"] = None
    body.line(f"{function}({', '.join(used)});")
