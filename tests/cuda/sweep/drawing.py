"""The random choices that the sweep's problems share."""

import random

from ir_cases import Case, whole

# Tiles, vectors and slices have these sizes, so faults lie just beside them.
EDGES = 8, 16, 32, 64, 128, 256, 512, 1024, 2048


class Problem(Case):
    """A graph that its name determines. One in four has dynamic sizes."""

    def __init__(self, name):
        super().__init__()
        self.random = random.Random(name)
        self.is_exact = True
        self.is_dynamic = self.chance(0.25)
        # The symbols' values in each call. Tactics are proposed for the last.
        self.calls = [{} for _ in range(3 if self.is_dynamic else 1)]

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *options):
        return self.random.choice(options)

    def size(self, most, unit=1):
        """A multiple of `unit`: tiny, beside an edge, or anywhere up to `most`."""
        edge = self.one_of(*(n for n in EDGES if n <= max(most, EDGES[0])))
        tiny, beside = self.random.randint(1, 3), edge // unit + self.one_of(-1, 0, 1)
        count = self.one_of(tiny, beside, beside, *self.random.choices(range(most // unit), k=2))
        return unit * min(max(count, 1), most // unit)

    def varying(self, most, least=1, may_be_empty=False):
        """A size, or in a dynamic problem perhaps a symbol."""
        values = [least - 1 + self.size(most) for _ in self.calls]
        if not self.is_dynamic or self.chance(0.3):
            return values[-1]
        if may_be_empty and self.chance(0.2):
            values[0] = 0
        symbol, bounds = f"s{len(self.head)}", f"min={min(least, *values)} max={least + most}"
        self.head.append(f"symbol {symbol} {bounds} hint={values[-1]}")
        for call, value in zip(self.calls, values):
            call[symbol] = value
        return symbol

    def unbounded(self, most):
        """A symbol whose values are those of `varying`, but which a pass must take for large."""
        symbol, values = f"s{len(self.head)}", [self.size(most) for _ in self.calls]
        self.head.append(f"symbol {symbol} min=1 max=65536 hint={values[-1]}")
        for call, value in zip(self.calls, values):
            call[symbol] = value
        return symbol

    def strided(self, dtype, shape, fill=whole):
        """An input, which may be a view: with two axes swapped, or a slice of longer rows."""
        axes = list(range(len(shape)))
        match self.one_of("dense", "dense", "dense", "swapped", "sliced"):
            case "swapped" if len(shape) > 1:
                a, b = self.random.sample(axes, 2)
                axes[a], axes[b] = b, a
                return self.permute(self.input(dtype, [shape[k] for k in axes], fill), axes)
            case "sliced":
                before, after = self.one_of((1, 0), (0, 1), (2, 2), (3, 5), (8, 0), (8, 8))
                rows = self.input(dtype, [*shape[:-1], f"{shape[-1]} + {before + after}"], fill)
                return self.view(rows, shape, ", ".join(f"i{k}" for k in axes) + f" + {before}")
        return self.input(dtype, shape, fill)

    def finish(self, y):
        """Makes `y` the output, perhaps after what a kernel's epilogue would take on."""
        match self.one_of("plain", "plain", "residual", "permuted", "joined"):
            case "residual":
                y = self.cast(self.map("add", y, self.strided(y.dtype, y.shape)), y.dtype)
            case "permuted":
                y = self.permute(y, self.random.sample(range(len(y.shape)), len(y.shape)))
            case "joined":
                *rows, columns = y.shape
                more = self.one_of(1, 3, 8)
                parts = [self.input(y.dtype, [*rows, more]), y]
                shape = [*rows, f"{columns} + {more}"]
                y = self.node("concat", parts, y.dtype, shape, f"axes=[{len(rows)}]")
        self.output(y)
