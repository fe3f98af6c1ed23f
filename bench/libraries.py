"""Time Moxie's matmul against oneDNN's, on the workloads' main shapes.

It needs oneDNN 3, such as conda-forge's `onednn`. oneDNN gets BF16 operands if they are faster on
this processor, and otherwise FP32 operands, whose conversion is not timed.
"""

import argparse
import ctypes
import ctypes.util
import math
import random
import struct
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from harness import BUILD, print_heading, print_row

ROUNDS, LEAST_SECONDS = 3, 0.5
CPU, IN_ORDER, BF16, F32 = 1, 1, 2, 3
SOURCE, DESTINATION, WEIGHTS = 1, 17, 33


@dataclass(frozen=True)
class Shape:
    use: str
    layout: str  # one letter per operand: T if it is transposed, and N if not
    count: int
    rows: int
    cols: int
    depth: int


SHAPES = (
    Shape("`mini` experts, forward", "NT", 64, 256, 384, 512),
    Shape("`mini` experts, input gradient", "NN", 64, 256, 512, 384),
    Shape("`mini` experts, weight gradient", "TN", 64, 384, 512, 256),
    Shape("`mini` head, forward", "NT", 1, 512, 16384, 512),
    Shape("`mini` head, weight gradient", "TN", 1, 16384, 512, 512),
    Shape("`wide` expert, forward", "NT", 1, 512, 4096, 6144),
    Shape("`wide` expert, input gradient", "NN", 1, 512, 6144, 4096),
    Shape("`wide` expert, weight gradient", "TN", 1, 4096, 6144, 512),
)


class Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))


class OneDnn:
    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.engine = self.create("engine_create", CPU, ctypes.c_size_t(0))
        self.stream = self.create("stream_create", self.engine, IN_ORDER)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, f"dnnl_{name}")(*arguments):
            raise NotImplementedError(f"dnnl_{name} gave status {status}")

    def create(self, name: str, *arguments: object) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self.call(name, ctypes.byref(handle), *arguments)
        return handle

    def describe(
        self, kind: int, count: int, rows: int, cols: int, turned: bool
    ) -> ctypes.c_void_p:
        sizes = ctypes.c_int64 * 12
        strides = sizes(rows * cols, *((1, rows) if turned else (cols, 1)))
        return self.create(
            "memory_desc_create_with_strides", 3, sizes(count, rows, cols), kind, strides
        )

    def random_memory(self, kind: int, description: ctypes.c_void_p, count: int) -> ctypes.c_void_p:
        memory = self.create("memory_create", description, self.engine, ctypes.c_void_p(-1))
        data = ctypes.c_void_p()
        self.call("memory_get_data_handle", memory, ctypes.byref(data))
        size = 2 if kind == BF16 else 4
        some = b"".join(struct.pack("<f", random.gauss(0, 1))[-size:] for _ in range(1009))
        ctypes.memmove(data, some * (count // 1009 + 1), count * size)
        return memory

    def gflops(self, kind: int, s: Shape) -> float:
        matrices = {
            SOURCE: (s.rows, s.depth, s.layout[0] == "T"),
            WEIGHTS: (s.depth, s.cols, s.layout[1] == "T"),
            DESTINATION: (s.rows, s.cols, False),
        }
        a, b, out = descriptions = [self.describe(kind, s.count, *m) for m in matrices.values()]
        plan = self.create("matmul_primitive_desc_create", self.engine, a, b, None, out, None)
        product = self.create("primitive_create", plan)
        arguments = (Argument * 3)(
            *(
                Argument(role, self.random_memory(kind, description, s.count * m[0] * m[1]))
                for (role, m), description in zip(matrices.items(), descriptions, strict=True)
            )
        )
        best, tries, begun = math.inf, 0, time.perf_counter()
        while (tries := tries + 1) <= 4 or time.perf_counter() - begun < LEAST_SECONDS:
            start = time.perf_counter()
            self.call("primitive_execute", product, self.stream, 3, arguments)
            self.call("stream_wait", self.stream)
            best = min(best, time.perf_counter() - start)
        for argument in arguments:
            self.call("memory_destroy", ctypes.c_void_p(argument.memory))
        return 2 * s.count * s.rows * s.cols * s.depth / best / 1e9

    def best_type(self) -> int:
        try:
            return max((BF16, F32), key=lambda kind: self.gflops(kind, SHAPES[0]))
        except NotImplementedError:
            return F32


def our_gflops(s: Shape) -> float:
    sizes = map(str, (s.count, s.rows, s.cols, s.depth))
    return float(subprocess.check_output([str(BUILD / "time_matmul"), s.layout, *sizes]))


def main() -> None:
    beside_python = Path(sys.prefix, "lib", "libdnnl.so.3")
    found = str(beside_python) if beside_python.exists() else ctypes.util.find_library("dnnl")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", default=found, required=not found, help="libdnnl.so.3")
    try:
        library = OneDnn(parser.parse_args().library)
        kind = library.best_type()
    except (OSError, AttributeError) as error:
        sys.exit(f"cannot use oneDNN 3: {error}")

    their_name = f"oneDNN in {'BF16' if kind == BF16 else 'FP32'}"
    print_heading("Product", "Count x rows x columns x depth", "Moxie, GFLOP/s", their_name)
    for s in SHAPES:
        rounds = [(our_gflops(s), library.gflops(kind, s)) for _ in range(ROUNDS)]
        best = (f"{max(side):.0f}" for side in zip(*rounds, strict=True))
        print_row([s.use, f"{s.count} x {s.rows} x {s.cols} x {s.depth}", *best])


if __name__ == "__main__":
    main()
