"""The `forward` of an accelerated pooling or upsampling module."""

from typing import Any

from torch import Tensor, nn

from faltung.core.spec import WindowSpec
from faltung.ops import windows
from faltung.ops.calls import Operation
from faltung.ops.specs import window_spec
from faltung.torch import formats, functional, operands
from faltung.torch.layer import LayerDeclined, LayerOverride
from faltung.torch.overrides import OverrideSettings


class _WindowLayer(LayerOverride):
    def request(self, x: Tensor) -> tuple[Operation, int, WindowSpec]:
        """Return the operation that the module stands for, with its rank and its options."""
        raise NotImplementedError

    def compute(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        self.check(x)
        if reason := self.why_unsupported(self.module):
            raise LayerDeclined(reason)
        if args or kwargs or operands.is_autocasting():
            raise LayerDeclined("autocast has rules of its own for it")
        operation, rank, spec = self.request(x)
        has_channels_last = x.ndim == rank + 2 and (operation, rank) != (windows.AVG_POOL, 3)
        if (rank == 1 or x.ndim == rank + 1) and x.stride(-1) != 1 and operation is not windows.UPSAMPLE_NEAREST:
            raise LayerDeclined("its input is transposed, where PyTorch's memory format varies")
        result = self.invoke(operation, (x,), spec)
        channels_last = has_channels_last and formats.suggests_channels_last(x.shape, x.stride())
        order = formats.memory_format(x.ndim, channels_last)
        if isinstance(result, tuple):
            return tuple(part.contiguous(memory_format=order) for part in result)
        return result.contiguous(memory_format=order)


class Pooling(_WindowLayer, kind="torch.Pooling"):
    __slots__ = "averages", "rank"
    classes = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)

    def __init__(self, module: Any, settings: OverrideSettings) -> None:
        super().__init__(module, settings)
        self.averages, rank = divmod([isinstance(module, known) for known in self.classes].index(True), 3)
        self.rank = rank + 1

    def request(self, x: Tensor) -> tuple[Operation, int, WindowSpec]:
        module, rank = self.module, self.rank
        kernel, padding = functional.per_axis(module.kernel_size, rank), functional.per_axis(module.padding, rank)
        if len(kernel) != rank or any(2 * amount > taps for amount, taps in zip(padding, kernel, strict=False)):
            raise LayerDeclined("PyTorch refuses its kernel size or padding")
        stride = functional.per_axis(module.stride or kernel, rank)
        if not self.averages:
            dilation = functional.per_axis(module.dilation, rank)
            spec = window_spec(
                kernel, stride, padding, dilation, module.ceil_mode, return_indices=module.return_indices
            )
            return windows.MAX_POOL, rank, spec
        if getattr(module, "divisor_override", None) is not None:
            raise LayerDeclined("it has a divisor_override")
        return (
            windows.AVG_POOL,
            rank,
            window_spec(kernel, stride, padding, 1, module.ceil_mode, module.count_include_pad),
        )


class Upsampling(_WindowLayer, kind="torch.Upsampling"):
    classes = (nn.Upsample,)

    def request(self, x: Tensor) -> tuple[Operation, int, WindowSpec]:
        module, sizes, rank = self.module, x.shape[2:], x.ndim - 2
        if module.mode != "nearest" or module.align_corners is not None:
            raise LayerDeclined(f"its mode is {module.mode}, with align_corners={module.align_corners}")
        if not 1 <= rank <= 3 or 0 in sizes or (module.size is None) == (module.scale_factor is None):
            raise LayerDeclined("PyTorch refuses its input, size or scale factor")
        given = module.scale_factor if module.size is None else module.size
        factors = given if isinstance(given, (tuple, list)) else (given,) * rank
        if module.size is not None and len(factors) == rank:
            factors = [count / size for count, size in zip(factors, sizes, strict=True)]
        if any(factor % 1 for factor in factors):
            raise LayerDeclined("its factor is not a whole number, where PyTorch picks other samples")
        if not all(map(formats.repeats_evenly, sizes, map(int, factors))):
            raise LayerDeclined("PyTorch's rounding picks other samples at this size and factor")
        return windows.UPSAMPLE_NEAREST, rank, window_spec(scale=tuple(factors))
