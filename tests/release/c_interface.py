"""Read the C interface from an SDK folder: its files, its libraries' symbols, and what its headers declare."""

import re

from pycparser import CParser, c_ast, c_generator
from support import run

LIBRARIES = ("libascendcl.so", "libacl_rt.so", "libhccl.so", "libhcomm.so")
SYSTEM_TYPES = ["size_t", "bool", *(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64))]


def output_of(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def symbols(library):
    lines = output_of("nm", "--dynamic", "--defined-only", library).splitlines()
    return sorted(name for _, kind, name in map(str.split, lines) if kind == "T" and not name.startswith("_"))


def variables(script):
    """The variables that sourcing a script exports."""
    before, after = (output_of("env", "-i", "bash", "-c", f"{line}; compgen -e") for line in (":", f". '{script}'"))
    return sorted(set(after.split()) - set(before.split()))


def words_from(header, include):
    """Every identifier that a program sees when it includes this header alone."""
    text = output_of("gcc", "-E", "-dD", "-P", f"-I{include}", "-xc", "-", input=f'#include "{header}"\n')
    return set(re.findall(r"\w+", text))


class Declarations:
    """What the headers in a folder declare, as C text that can be compiled against other headers."""

    def __init__(self, include):
        headers = files(include)
        self.includes = "".join(f'#include "{header}"\n' for header in headers)
        self.names = set()
        self.redeclarations = []  # C accepts a prototype or a typedef twice only if both have the same type
        self.numbers = []  # expressions for each constant, size and offset
        for header in headers:
            self.add_constants(re.findall(r"^#define (\w+) ", (include / header).read_text(), re.MULTILINE))
        for node in self.parse(include).ext[len(SYSTEM_TYPES) :]:
            self.add(node)

    def parse(self, include):
        """Only the folder's own lines are parsed, since the system's headers use compiler extensions."""
        lines = [f"typedef int {name};" for name in SYSTEM_TYPES]
        is_own = False
        for line in output_of("gcc", "-E", f"-I{include}", "-xc", "-", input=self.includes).splitlines():
            if line.startswith("#"):
                is_own = str(include) in line
            elif is_own:
                lines.append(line)
        return CParser().parse("\n".join(lines))

    def add_constants(self, names):
        self.names.update(names)
        self.numbers.extend(names)

    def add(self, node):
        if isinstance(node, c_ast.FuncDef):
            node = node.decl
        self.names.add(node.name)
        body = node.type.type
        if isinstance(body, c_ast.Enum):
            self.numbers.append(f"sizeof({node.name})")
            self.add_constants([each.name for each in body.values.enumerators])
        elif isinstance(body, c_ast.Struct | c_ast.Union) and body.decls:
            self.numbers.append(f"sizeof({node.name})")
            for field in field_paths(body):
                self.numbers.append(f"offsetof({node.name}, {field})")
                self.numbers.append(f"sizeof((({node.name} *)0)->{field})")
        else:
            self.redeclarations.append(c_generator.CGenerator().visit(node) + ";")

    def measure(self, include, scratch):
        """Compile against the headers in ``include``, and return the value of each constant, size and offset."""
        prints = [f'printf("%lld\\n", (long long)({number}));' for number in self.numbers]
        lines = ["#include <stdio.h>", self.includes, *self.redeclarations, "int main(void) {", *prints, "}"]
        output_of("gcc", f"-I{include}", "-xc", "-", "-o", scratch / "measure", input="\n".join(lines))
        return dict(zip(self.numbers, map(int, output_of(scratch / "measure").split()), strict=True))


def field_paths(body):
    """The fields of a struct or union, such as ``loc`` and ``loc.id``. Later fields may take reserved space."""
    if not isinstance(body, c_ast.Struct | c_ast.Union):
        return
    for field in body.decls or []:
        if field.name is None:
            yield from field_paths(field.type)
        elif field.name not in ("reserved", "rsv"):
            yield field.name
            yield from (f"{field.name}.{inner}" for inner in field_paths(field.type.type))
