"""The problems on which tactics are timed, as graphs in the IR's text form.

The cost models estimate a step's time in a chain of steps, where each kernel starts while the one
before it ends. So each problem repeats a layer, with new weights each time.
"""

import dataclasses
import math

import torch

DTYPES = {
    "b8": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
}
LAYERS = 3


@dataclasses.dataclass
class Value:
    name: str
    dtype: str
    shape: list[int]

    def random(self, device: str) -> torch.Tensor:
        """Small enough that no sum overflows, and not zero, which would save the GPU power."""
        dtype = DTYPES[self.dtype]
        if dtype.is_floating_point:
            return torch.randn(self.shape, device=device, dtype=dtype).mul_(0.01)
        return torch.randint(1, 100, self.shape, device=device, dtype=torch.uint8).to(dtype)


class Problem:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: list[str] = []
        self.inputs: list[Value] = []
        self.weights: list[Value] = []

    def node(self, op: str, operands: list[Value], dtype: str, shape: list[int], more="") -> Value:
        name = f"%{len(self.lines)}"
        self.lines.append(
            f"{name} = {op}({', '.join(x.name for x in operands)}) {dtype}{shape} {more}"
        )
        return Value(name, dtype, shape)

    def input(self, dtype: str, shape: list[int]) -> Value:
        self.inputs.append(self.node("input", [], dtype, shape, f'name="x{len(self.inputs)}"'))
        return self.inputs[-1]

    def weight(self, dtype: str, shape: list[int]) -> Value:
        self.weights.append(self.node("weight", [], dtype, shape, f'name="w{len(self.weights)}"'))
        return self.weights[-1]

    def map(self, function: str, *operands: Value) -> Value:
        """Computes in float32, and gives the first operand's type."""
        dtype, shape = operands[0].dtype, operands[0].shape
        if dtype == "f32":
            return self.node(function, list(operands), dtype, shape)
        floats = [self.node("cast", [x], "f32", shape, "exact") for x in operands]
        return self.node("cast", [self.node(function, floats, "f32", shape)], dtype, shape)

    def centre(self, x: Value) -> Value:
        """Stands for a norm: a reduction along each row, which the whole row then uses."""
        floats = self.node("cast", [x], "f32", x.shape, "exact")
        peaks = self.node("reduce", [floats], "f32", [*x.shape[:2], 1], "fn=max axes=[2]")
        spread = self.node("view", [peaks], "f32", x.shape, "index=[i0, i1, 0]")
        return self.node("cast", [self.map("sub", floats, spread)], x.dtype, x.shape)

    def linear(self, x: Value, columns: int, weights: str) -> Value:
        depth = x.shape[2]
        dtype = {"int8": "i8", "int4": "u8"}.get(weights, x.dtype)
        w = self.weight(dtype, [1, columns, depth // 2 if weights == "int4" else depth])
        operands = [x, w, self.weight("f32", [columns])]
        if weights in ("int8", "int4"):
            operands.append(self.weight("f32", [columns]))
        if weights == "int4":
            operands.append(self.weight(x.dtype, [columns, depth // 64, 1]))
        return self.node("matmul", operands, x.dtype, [*x.shape[:2], columns])

    def conv(self, x: Value, channels: int, taps: int, stride=1, groups=1) -> Value:
        rank = len(x.shape) - 2
        w = self.weight(x.dtype, [channels, *[taps] * rank, x.shape[-1] // groups])
        shape = [x.shape[0], *(math.ceil(n / stride) for n in x.shape[1:-1]), channels]
        window = f"stride={[stride] * rank} padding={[taps // 2] * rank} dilation={[1] * rank}"
        window += f" groups={groups}"
        window += " tf32" * (x.dtype == "f32")
        y = self.node("conv", [x, w, self.weight("f32", [channels])], x.dtype, shape, window)
        return self.map("abs", y)

    def returning(self, x: Value) -> "Problem":
        self.lines.append(f"output {x.name}")
        return self

    def graph(self) -> str:
        return "\n".join(self.lines) + "\n"


def mlp(rows: int, width: int, hidden: int, weights: str = "plain") -> Problem:
    p = Problem(f"mlp {rows}x{width}x{hidden} {weights}")
    x = p.input("bf16", [1, rows, width])
    for _ in range(LAYERS):
        inner = p.map("gelu", p.linear(p.centre(x), hidden, weights))
        x = p.map("add", x, p.linear(inner, width, weights))
    return p.returning(x)


def bottleneck(dtype: str, batch: int, size: int, channels: int, inner: int, groups=1) -> Problem:
    """As in ResNet. With as many groups as inner channels, it is MobileNet's block."""
    p = Problem(f"bottleneck {dtype} {batch}x{size}x{size}x{channels}x{inner} groups {groups}")
    x = p.input(dtype, [batch, size, size, channels])
    for _ in range(LAYERS):
        y = p.conv(p.conv(x, inner, 1), inner, 3, groups=groups)
        x = p.map("add", x, p.conv(y, channels, 1))
    return p.returning(x)


def residual(shape: list[int], taps: int) -> Problem:
    """As in a vocoder, or a U-Net of volumes."""
    p = Problem(f"residual {'x'.join(map(str, shape))} taps {taps}")
    x = p.input("f16", shape)
    for _ in range(LAYERS):
        x = p.map("add", x, p.conv(p.conv(x, shape[-1], taps), shape[-1], taps))
    return p.returning(x)


def stem(batch: int, size: int, channels: int, taps: int, stride: int) -> Problem:
    p = Problem(f"stem {batch}x{size}x{size}x{channels} taps {taps} stride {stride}")
    image = p.conv(p.input("f16", [batch, size, size, 8]), 3, 1)
    return p.returning(p.conv(p.conv(image, channels, taps, stride), 8, 1))


def attention(
    batch: int, heads: int, key_heads: int, queries: int, keys: int, size: int, mask: str = "none"
) -> Problem:
    p = Problem(f"attention {batch}x{heads}/{key_heads}x{queries}x{keys}x{size} mask {mask}")
    x = p.input("bf16", [batch, heads, queries, size])
    masks = [p.input("b8", [batch, heads, queries, keys])] if mask == "full" else []
    attributes = f"value={size**-0.5}" + " causal" * (mask == "causal")
    for _ in range(LAYERS + 1):
        k, v = (p.input("bf16", [batch, key_heads, keys, size]) for _ in range(2))
        x = p.node("attention", [x, k, v, *masks], x.dtype, x.shape, attributes)
    return p.returning(x)


def standard() -> list[Problem]:
    """Layers of transformers and CNNs, from one token or image to a batch that fills the GPU."""
    return [
        *(mlp(rows, 2048, 8192) for rows in (1, 8, 64, 512)),
        *(mlp(rows, 768, 3072) for rows in (4, 128, 1024, 4096)),
        mlp(1, 4096, 14336),
        mlp(8192, 320, 1280),
        *(mlp(rows, 2048, 8192, w) for rows in (1, 16, 256) for w in ("int8", "int4")),
        *(
            bottleneck("f16", batch, size, 4 * inner, inner)
            for batch in (1, 32)
            for size, inner in ((56, 64), (14, 256), (7, 512))
        ),
        bottleneck("f32", 1, 64, 256, 256),
        bottleneck("f16", 8, 56, 24, 144, groups=144),
        bottleneck("f16", 8, 14, 112, 672, groups=672),
        residual([2, 100000, 32], 7),
        residual([2, 6000, 256], 7),
        residual([1, 96, 96, 96, 32], 3),
        residual([1, 32, 32, 32, 128], 3),
        stem(16, 224, 64, 7, 2),
        stem(1, 512, 64, 3, 1),
        attention(1, 12, 12, 128, 128, 64),
        attention(32, 12, 12, 128, 128, 64),
        attention(4, 12, 12, 200, 200, 64, "full"),
        attention(2, 5, 5, 4096, 4096, 64),
        attention(1, 32, 8, 1024, 1024, 128, "causal"),
        attention(1, 32, 8, 1, 1024, 64),
        attention(8, 32, 8, 1, 4096, 128),
    ]
