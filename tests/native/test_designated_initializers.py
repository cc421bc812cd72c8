"""In host code, nvcc 12.0 silently drops the designators that follow a skipped member."""

import re

from layerzoo.native import sources


def members_of_structs(text):
    """Relies on clang-format's indentation, which tells a member from a method's variable."""
    for indent, body in re.findall(r"^(?=( *)struct [^\n;]*\{\n(.*?)^\1\};)", text, re.M | re.S):
        without_defaults = re.sub(r" = [^,;\n]*", "", body)
        lines = re.findall(rf"^{indent}  (?!static|using)(\w[^\n(]*);", without_defaults, re.M)
        yield [name for line in lines for name in re.findall(r"(\w+)(?:\[.*?\])?(?:,|$)", line)]


def designators(text):
    """The names in each initializer, apart from those of the initializers within it."""
    open_braces = [[]]
    for token in re.findall(r"[{}]|(?<=[{\s])\.\w+(?= =\s)", text):
        if token == "{":
            open_braces.append([])
        elif token != "}":
            open_braces[-1].append(token[1:])
        elif names := open_braces.pop():
            yield names


def with_gaps(text):
    text = re.sub(r" *//.*", "", text)
    structs = list(members_of_structs(text))
    return [
        names
        for names in designators(text)
        if not any(members[: len(names)] == names for members in structs)
    ]


def test_a_gap_is_found():
    struct = "struct A {\n  int a = 0, b[2];\n  float* c = nullptr;  // note\n};\n"
    assert not with_gaps(struct + "A x{.a = 1, .b = {1, 2}};")
    assert with_gaps(struct + "A x{.a = 1, .c = p};") == [["a", "c"]]


def test_no_file_that_nvcc_compiles_skips_a_member():
    for library in sources.library_names():
        for unit in sources.units_of(library, "cuda"):
            if unit.path.endswith(".cu"):
                gaps = with_gaps(b"\n".join(unit.files.values()).decode())
                assert not gaps, unit.path
