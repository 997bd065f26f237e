"""The C text that follows from the declared calls: headers, and each library's exported functions."""

from collections.abc import Iterable
from pathlib import Path

from emu.acl import calls  # noqa: F401 (it declares them)
from emu.acl.declarations import CALLS, OPAQUE_BYTES, VendorCall
from emu.errors import AclCode, HcclCode

HERE = Path(__file__).parent
INCLUDE = HERE / "include"


def headers() -> dict[str, str]:
    """The types as they stand in ``include``, followed by the prototypes."""
    texts = {}
    for path in sorted(INCLUDE.rglob("*.h")):
        name = str(path.relative_to(INCLUDE))
        texts[name] = path.read_text()
        if prototypes := [_prototype(call) for call in CALLS.values() if call.header == name]:
            guarded = ('#ifdef __cplusplus\nextern "C" {\n#endif', *prototypes, "#ifdef __cplusplus\n}\n#endif")
            texts[name] += "\n" + "\n".join(guarded) + "\n"
    for name in ("hcomm_primitives.h", "hcomm_res_defs.h"):  # programs look for them in these places too
        texts[f"hcomm/{name}"] = texts[f"hccl/{name}"] = f'#include "../{name}"\n'
    return texts


def _prototype(call: VendorCall) -> str:
    return f"{call.prototype};" + " /* refused */" * (call.function is None)


def failure_of(call: VendorCall) -> int:
    """What it returns if the emulator itself has failed."""
    if call.result not in ("aclError", "HcclResult", "int32_t"):
        return 0
    return HcclCode.INTERNAL if call.is_hccl else AclCode.INTERNAL_ERROR


def exports(listed: Iterable[VendorCall]) -> str:
    """Each function puts its arguments in 8-byte slots, and calls Python with its name and its return address."""
    chosen = list(listed)
    lines = ["#include <string.h>", *(f'#include "{name}"' for name in sorted({call.header for call in chosen}))]
    lines.append("uint64_t hccl_emu_call(const char *, const uint64_t *, void *, uint64_t);")
    for call in chosen:
        lines += [call.prototype, "{", f"    uint64_t slots[{len(call.parameters) + 1}] = {{0}}, bits;"]
        lines.append(f"    {call.result} result;")
        for at, each in enumerate(call.parameters):
            if each.ctype in OPAQUE_BYTES:
                lines.append(f"    slots[{at}] = (uintptr_t)&{each.name};")
            else:
                lines.append(f"    memcpy(&slots[{at}], &{each.name}, sizeof {each.name});")
        lines.append(
            f'    bits = hccl_emu_call("{call.name}", slots, __builtin_return_address(0), {failure_of(call):d});'
        )
        lines += ["    memcpy(&result, &bits, sizeof result);", "    return result;", "}"]
    return "\n".join(lines) + "\n"
