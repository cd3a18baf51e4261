"""Compiles the PTX on standard input to the library that its argument names, by way of C.

It knows the instructions that LLVM emits for our kernels, and fails on any other.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

_EXPRESSIONS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "rem": "{0} % {1}"},
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}", "neg": "-{0}", "mov": "{0}"},
    **{"mad": "{0} * {1} + {2}", "fma": "fmaf({0}, {1}, {2})", "abs": "fabs({0})", "cvta": "{0}"},
    **{"min": "{0} < {1} || {1} != {1} ? {0} : {1}", "max": "{0} > {1} || {1} != {1} ? {0} : {1}"},
    **{"rsqrt": "1 / sqrtf({0})", "rcp": "1 / {0}", "sqrt": "sqrtf({0})", "ex2": "exp2f({0})"},
    **{"lg2": "log2f({0})"},
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ROUNDINGS = {"rmi": "floorf", "rpi": "ceilf", "rzi": "truncf", "rni": "rintf"}


def bits(type):
    return int(type[1:])


def c_type(type):
    return "u8" if type == "pred" else type.replace("b", "u")


class Kernel:
    def __init__(self, name, body):
        self.name = name
        self.registers = {}
        self.pauses = 0
        body = re.sub(r"(\$\w+):", r"\1:;", body)
        self.lines = [self.statement(" ".join(each.split())) for each in body.split(";") if each.strip()]

    def __str__(self):
        cases = "".join(f"case {at}: goto resume{at};" for at in range(1, self.pauses + 1))
        start = (
            f"static void kernel_{self.name}(Thread *own) {{ u64 *r = own->registers; switch (own->resume) {{{cases}}}"
        )
        return "\n".join([start, *self.lines, "}", f"LAUNCHER({self.name}, {len(self.registers)})"])

    def register(self, name):
        return f"r[{self.registers.setdefault(name, len(self.registers))}]"

    def read(self, operand, type):
        if operand.startswith("!"):
            return f"!{self.read(operand[1:], type)}"
        if special := re.fullmatch(r"%(n?tid|n?ctaid)\.([xyz])", operand):
            raw = f"own->{special[1]}[{'xyz'.index(special[2])}]"
        elif "_param_" in operand:
            raw = f"(u64)arguments[{operand.rpartition('_')[2]}]"
        elif operand.startswith("%"):
            raw = "own->laneid" if operand == "%laneid" else self.register(operand)
        else:
            raw = re.sub("^0[fd]", "0x", operand.removesuffix("U")).replace("__dynamic_shared_memory__", "0") + "ull"
        if type == "pred":
            return f"({raw} & 1)"
        return f"BITS(u{bits(type)}, {type}, {raw})" if type[0] == "f" else f"(({c_type(type)})({raw}))"

    def write(self, operand, type, value):
        value = f"BITS({type}, u{bits(type)}, {value})" if type[0] == "f" else f"({c_type(type)})({value})"
        return "" if operand == "_" else f"{self.register(operand)} = {value};"

    def pause(self, is_barrier):
        self.pauses += 1
        return f"own->resume = {self.pauses}; own->at_barrier = {is_barrier:d}; return; resume{self.pauses}:;"

    def exchange(self, word):
        """Offer a word to the warp, and wait until all its lanes have."""
        return f"offer(own, {self.pauses + 1})->word = {self.read(word, 'b32')}; {self.pause(False)}"

    def statement(self, text):
        if text.startswith((".reg", ".pragma")):
            return ""
        if text.endswith(":"):
            return text + ";"
        guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
        operands = [
            re.findall(r"[^{}, ]+", each) if "{" in each else each for each in re.findall(r"{.*?}|[^, ]+", rest)
        ]
        name, *words = opcode.split(".")
        code = getattr(self, f"_{name}", None) or (lambda *given: self.arithmetic(name, *given))
        return f"if ({self.read(guard, 'pred') if guard else 1}) {{ {code(words, *operands)} }}"

    def arithmetic(self, name, words, result, *operands):
        type = words[-1]
        if type == "f16x2":
            return self.on_pairs(name, result, operands)
        values = [self.read(each, type) for each in operands]
        if "wide" in words or "hi" in words:
            wide = f"{type[0]}{2 * bits(type)}"
            product = f"({'__int128' if bits(type) == 64 else wide}){values[0]} * {values[1]}"
            if "hi" in words:
                return self.write(result, type, f"({product}) >> {bits(type)}")
            return self.write(result, wide, " + ".join([product, *(self.read(each, wide) for each in operands[2:])]))
        found = _EXPRESSIONS[name].format(*values)
        return self.write(
            result, type, f"isunordered({', '.join(values)}) ? NAN : ({found})" if "NaN" in words else found
        )

    def on_pairs(self, name, result, operands):
        halves = []
        for half in range(2):
            found = _EXPRESSIONS[name].format(*(f"half_of({self.read(each, 'b32')}, {half}, 0)" for each in operands))
            halves.append(f"(u32)BITS(f16, u16, {found}) << {16 * half}")
        return self.write(result, "b32", " | ".join(halves))

    def _lop3(self, words, result, first, second, third, table):
        values = [self.read(each, "b32") for each in (first, second, third)]
        rows = (row for row in range(8) if int(table, 0) >> row & 1)
        terms = (" & ".join("~" * (not row >> 2 - at & 1) + each for at, each in enumerate(values)) for row in rows)
        return self.write(result, "b32", " | ".join(f"({term})" for term in terms))

    def _ret(self, words):
        return "own->resume = EXITED; return;"

    def _bra(self, words, label):
        return f"goto {label};"

    def _bar(self, words, number):
        return f"own->warp_syncs++; {self.exchange('0')}" if words[0] == "warp" else self.pause(True)

    def _membar(self, words):
        return ""

    def _atom(self, words, result, address, last):
        assert words == ["global", "inc", "u32"]
        update = f"u32 old = *items; *items = old >= {self.read(last, 'u32')} ? 0 : old + 1;"
        return self.pointer(words, address, 1, is_write=True) + update + self.write(result, "u32", "old")

    def _cp(self, words, *operands):
        if words[1] == "commit_group":
            return "own->copy_groups++;"
        if words[1] == "wait_group":
            return f"wait_for_copies(own, {operands[0]});"
        target, source, size, present = operands
        assert size == "16"
        return f"start_copy(own, {self.address(target)}, {self.address(source)}, {self.read(present, 'u32')});"

    def _mov(self, words, result, source):
        type = words[-1]
        parts = result if isinstance(result, list) else source
        if isinstance(parts, str):
            return self.write(result, type, self.read(source, type))
        part = f"b{bits(type) // len(parts)}"
        if parts is result:
            return "".join(
                self.write(each, part, f"{self.read(source, type)} >> {at * bits(part)}")
                for at, each in enumerate(parts)
            )
        return self.write(
            result,
            type,
            " | ".join(f"(u64){self.read(each, part)} << {at * bits(part)}" for at, each in enumerate(parts)),
        )

    def _shl(self, words, result, value, count, operator="<<"):
        type = words[-1]
        count = self.read(count, "u32")
        return self.write(result, type, f"(__int128){self.read(value, type)} {operator} ({count} < 64 ? {count} : 64)")

    def _shr(self, *given):
        return self._shl(*given, ">>")

    def _bfe(self, words, result, value, start, length):
        type = words[-1]
        start = self.read(start, "u32")
        length = self.read(length, "u32")
        top = f"({type})({self.read(value, type)} << ({bits(type)} - {start} - {length}))"
        return self.write(result, type, f"{top} >> ({bits(type)} - {length})")

    def _prmt(self, words, result, low, high, selector):
        pair = f"((u64){self.read(high, 'b32')} << 32 | {self.read(low, 'b32')})"
        selector = self.read(selector, "b32")
        picks = [f"(s8)({pair} >> ({selector} >> {4 * at} & 7) * 8) >> ({selector} >> {4 * at} & 8)" for at in range(4)]
        return self.write(result, "b32", " | ".join(f"(u32)(u8)({pick}) << {8 * at}" for at, pick in enumerate(picks)))

    def _selp(self, words, result, chosen, other, condition):
        type = words[-1]
        return self.write(
            result, type, f"{self.read(condition, 'pred')} ? {self.read(chosen, type)} : {self.read(other, type)}"
        )

    def _setp(self, words, result, left, right, other=None):
        test = words[0]
        left, right = (self.read(each, words[-1]) for each in (left, right))
        unordered = f"({left} != {left} || {right} != {right})"
        if test in ("nan", "num"):
            found = "!" * (test == "num") + unordered
        else:
            found = f"({unordered} ? {test.endswith('u'):d} : {left} {_COMPARISONS[test[:2]]} {right})"
        return self.write(
            result, "pred", _EXPRESSIONS[words[1]].format(found, self.read(other, "pred")) if other else found
        )

    def _cvt(self, words, result, *operands):
        target = words[-2]
        values = [self.read(each, words[-1].replace("bf", "b")) for each in operands]
        if words[-1] == "bf16":
            values = [f"BITS(u32, f32, (u32){values[0]} << 16)"]
        if target == "bf16x2":
            return self.write(result, "b32", "to_bf16({}) << 16 | to_bf16({})".format(*values))
        if target == "f16x2":
            return self.write(result, "b32", "(u32)BITS(f16, u16, {}) << 16 | BITS(f16, u16, {})".format(*values))
        return self.write(result, target, f"{_ROUNDINGS.get(words[0], '')}({values[0]})")

    def address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        return f"{self.read(base, 'u64')} + {offset or 0}"

    def pointer(self, words, address, count, is_write=False):
        type = c_type(words[-1])
        if words[0] == "param":
            return f"{type} *items = ({type} *)({self.address(address)});"
        checked = f"in_{words[0]}(own, {self.address(address)}, {count} * sizeof({type}), {is_write:d})"
        return f"{type} *items = ({type} *){checked};"

    def _ld(self, words, results, address):
        results = [results] if isinstance(results, str) else results
        loads = (self.write(each, words[-1], f"items[{at}]") for at, each in enumerate(results))
        return self.pointer(words, address, len(results)) + "".join(loads)

    def _st(self, words, address, values):
        values = [values] if isinstance(values, str) else values
        stores = (f"items[{at}] = {self.read(each, words[-1])};" for at, each in enumerate(values))
        return self.pointer(words, address, len(values), is_write=True) + "".join(stores)

    def _shfl(self, words, result, value, lane, clamp, members):
        assert (clamp, members) == ("31", "-1")
        lane = {"bfly": "own->laneid ^ {}", "idx": "{}"}[words[1]].format(self.read(lane, "u32"))
        return self.exchange(value) + self.write(result, "b32", f"offer_of(own, {lane})->word")

    def _redux(self, words, result, value, members):
        assert (words[2], members) == ("s32", "-1")
        return self.exchange(value) + self.write(result, "s32", f"extreme(own, {['min', 'max'].index(words[1])})")

    def _movmatrix(self, words, result, pairs):
        assert ".".join(words) == "sync.aligned.m8n8.trans.b16"
        return self.exchange(pairs) + self.write(result, "b32", "transposed(own)")

    def _mma(self, words, results, left, right, sums):
        assert re.fullmatch(r"sync.aligned.m16n8k16.row.col.f32.(b?f16).\1.f32", ".".join(words))
        operands = ", ".join(self.read(each, "b32") for each in left + right)
        offer = f"offer_operands(offer(own, {self.pauses + 1}), {words[-2] == 'bf16':d}, (u32[]){{{operands}}});"
        found = f"f32 sums[] = {{{', '.join(self.read(each, 'f32') for each in sums)}}}; mma(own, sums);"
        writes = "".join(self.write(each, "f32", f"sums[{at}]") for at, each in enumerate(results))
        return offer + self.pause(False) + found + writes


def translate(ptx):
    kernels = re.findall(r"\.entry (\w+)\(.*?^{$(.*?)^}$", re.sub("//.*", "", ptx), re.DOTALL | re.MULTILINE)
    return "\n".join(['#include "threads.h"', *(str(Kernel(name, body)) for name, body in kernels)])


def build_library(ptx, library):
    """Compile `ptx` to a shared library, which appears whole: another process may be about to load it."""
    partial = library.with_suffix(f".{os.getpid()}")
    flags = ["-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", f"-I{Path(__file__).parent}", "-o", partial]
    subprocess.run(["cc", *flags, "-xc", "-", "-lm"], input=translate(ptx), text=True, check=True)
    partial.replace(library)


if __name__ == "__main__":
    build_library(sys.stdin.read(), Path(sys.argv[1]))
