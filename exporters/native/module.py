"""One LLVM module in the making."""

from collections.abc import Sequence

from llvmlite import ir

from edgekit.exporters.native.code import I8, I32, I64, Code, Value
from edgekit.exporters.native.cpus import Cpu
from edgekit.exporters.native.memory import CACHE_LINE

VOID = ir.VoidType()


class Module:
    def __init__(self, architecture: str) -> None:
        self.architecture, self.ir = architecture, ir.Module("model")
        self.word = I32 if architecture == "armv7" else I64
        self._bodies: dict[str, ir.Function] = {}
        self._blobs: dict[bytes, Value] = {}

    def function(
        self, result: ir.Type, arguments: Sequence[ir.Type], name: str | None = None, cpu: Cpu | None = None
    ) -> Code:
        """Only a function with a name is exported, and only one with a `cpu` may use that CPU's instructions."""
        function = ir.Function(self.ir, ir.FunctionType(result, arguments), name or self.ir.get_unique_name("part"))
        function.linkage = "" if name else "internal"
        function.attributes.add("nounwind")
        if cpu:
            if cpu.vector_bytes > 16:  # or vectors that are spilled lie across cache lines
                function.attributes.alignstack = cpu.vector_bytes
            tuning = "znver4" if cpu.architecture == "x86-64" else cpu.llvm_cpu
            settings = {"target-cpu": cpu.llvm_cpu, "tune-cpu": tuning, "target-features": cpu.features}
            settings |= dict.fromkeys(("min-legal-vector-width", "prefer-vector-width"), str(8 * cpu.vector_bytes))
            # llvmlite only lets through the attributes that it knows.
            set.update(function.attributes, (f'"{key}"="{value}"' for key, value in settings.items()))
        return Code(function, self.word)

    def shared(self, function: ir.Function) -> ir.Function:
        """This function, or an earlier one with the same text in its place."""
        earlier = self._bodies.setdefault(str(function).replace(f'@"{function.name}"', "", 1), function)
        if earlier is not function:
            del self.ir.globals[function.name]
        return earlier

    def blob(self, content: bytes, name: str | None = None) -> Value:
        if content not in self._blobs:
            kind = ir.ArrayType(I8, len(content) + 1)
            blob = self._blobs[content] = ir.GlobalVariable(self.ir, kind, name or self.ir.get_unique_name("data"))
            escaped = "\\" + (content + b"\0").hex("\\")  # llvmlite's own escaping takes seconds for a model's weights
            blob.initializer = ir.FormattedConstant(kind, f'c"{escaped}"')
            blob.global_constant, blob.align, blob.linkage = True, CACHE_LINE, "" if name else "private"
            blob.type = ir.PointerType()
        return self._blobs[content]
