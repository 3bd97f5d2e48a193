"""Takes the place of ptxas. In its listing each operand is a list of registers, and constants get some too."""

import re

# As in instructions.h and memory.h.
SPECIAL_REGISTERS = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
SPECIAL_REGISTERS += ["%laneid", "%warpid", "carry"]
TABLES = 1 << 61  # an address that the host does not use

_STATEMENT = re.compile(r"\.loc\s.*|(?P<label>[$\w]+):(?!:)|(?P<text>[@.a-z][^;]*);")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_TABLE = re.compile(r"\.(?:global|const) \.align \d+ \.b8 (\S+)\[(\d+)\](?: = \{([^}]*)\})?;")


def _literal(word):
    if re.fullmatch(r"0[fd][0-9A-F]+", word):
        return int(word[2:], 16)
    return int(word.removesuffix("U"), 0) % 2**64 if re.match(r"-?\d", word) else None


def _trap(ptx, at):
    """With the address of the message, which is the last one that was named."""
    return "trap " + re.findall(r"assertMessage_\d+", ptx[:at])[-1]


def _statements(ptx, start):
    """The kernel's instructions with their lines, and the instruction that each label names."""
    instructions, labels, line = [], {}, 1 + ptx.count("\n", 0, start)
    for found in _STATEMENT.finditer(ptx, start, ptx.index("$L__func_end", start)):
        line, start = line + ptx.count("\n", start, found.start()), found.start()
        text = found["text"] or ""
        if found["label"]:
            labels[found["label"]] = len(instructions)
        elif call := re.match(r"call\S*\s+(?:\(.*?\),\s*)?(\w+)", text):
            instructions.append((line, _trap(ptx, start) if call[1] == "__assertfail" else f"call.{call[1]}"))
        elif text and not text.startswith((".", "st.param", "createpolicy")):  # no effect here
            instructions.append((line, text))
    return [*instructions, (line, "ret")], labels


def assemble(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    entry = re.search(r"\.entry \w+\((.*?)\).*?\{", ptx, re.DOTALL)
    instructions, symbols = _statements(ptx, entry.end())
    symbols |= {name: n for n, name in enumerate(re.findall(r"\w+_param_\d+", entry[1]))}
    symbols["global_smem"], tables, local_bytes = 0, [], 0
    for name, size, contents in _TABLE.findall(ptx):
        values = [int(x) for x in re.findall(r"\d+", contents)]
        symbols[name] = TABLES + len(tables)
        tables += values + [0] * (int(size) - len(values) + -int(size) % 16)
    if local := re.search(r"\.local .*?(\w+)\[(\d+)\]", ptx[entry.end() :]):
        symbols[local[1]], local_bytes = 0, int(local[2])
    declared = {"_"} | {name for names in re.findall(r"\.reg\s+\S+([^;]*)", ptx) for name in _names(names)}
    registers = {name: n for n, name in enumerate(SPECIAL_REGISTERS)}

    def register(word):
        constant = symbols.get(word, _literal(word))
        if constant is None and word not in registers and not {word, word.rstrip("0123456789")} & declared:
            raise NotImplementedError(f"unknown PTX operand {word}")
        return registers.setdefault(word if constant is None else constant, len(registers))

    def operand(text):
        words = re.findall(r"[^\s,|+{}\[\]]+", text)
        words += ["0"] * (text[0] == "[" and len(words) == 1)  # an address is a base and an offset
        return _counted([register(word) for word in words])

    def instruction(line, text):
        negated, guard, opcode, rest = _INSTRUCTION.fullmatch(text).groups()
        operands = _counted([operand(x) for x in _OPERAND.findall(rest)])
        return f"\n{line} {opcode} {register(guard or '1')} {int(bool(negated))} {operands}"

    code = _counted([instruction(*x) for x in instructions])
    constants = _counted([f"{n} {value}" for value, n in registers.items() if isinstance(value, int)])
    return f"{len(registers)} {local_bytes}\n{_counted(tables)}\n{constants}\n{code}\n"


def _names(declaration):
    return re.findall(r"[%$\w]+", re.sub(r"<\d+>", "", declaration))


def _counted(items):
    return " ".join(map(str, [len(items), *items]))
