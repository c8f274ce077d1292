"""Convolution layers of real networks and filters, as cases of the benchmark."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import faltung
from faltung.bench import peers
from faltung.bench.case import OURS, Contender, Run, Settings, Trial
from faltung.bench.layer import Layer
from faltung.core.arrays import ArrayLike, describe
from faltung.core.dtypes import FLOAT32
from faltung.core.spec import ConvSpec
from faltung.ops import conv, dispatch
from faltung.ops.calls import Call, Operation, Shape
from faltung.ops.specs import conv_spec

WANTED = {"prepared": "y", "call": "y", "grad_input": "x", "grad_weight": "w"}
"""Which of a layer's input, weight and output each mode computes, or computes the gradient of."""


@dataclass(frozen=True)
class OurCall:
    """Our way to compute one mode of a layer; `y` is the output's gradient."""

    layer: Layer
    mode: str
    algorithm: str
    x: ArrayLike
    w: ArrayLike
    y: ArrayLike
    tf32: bool = False

    @property
    def _function(self) -> str:
        name = "conv_transpose" if self.layer.transposed else "conv"
        return f"{name}_{self.mode}" if self.mode.startswith("grad") else name

    def _arguments(self) -> tuple[tuple[ArrayLike, ArrayLike], dict[str, Any]]:
        options = self.layer.options | {"algorithm": self.algorithm, "tf32": self.tf32}
        if self.mode == "grad_input":
            return (self.y, self.w), options | {"input_shape": self.layer.input}
        if self.mode == "grad_weight":
            return (self.y, self.x), options | {"weight_shape": self.layer.weight}
        return (self.x, self.w), options

    def __call__(self) -> Run:
        operands, options = self._arguments()
        if self.mode == "prepared":
            return partial(
                (faltung.ConvTranspose if self.layer.transposed else faltung.Conv)(self.w, **options), self.x
            )
        return partial(getattr(faltung, self._function), *operands, **options)

    def _request(self) -> tuple[Operation, tuple[ArrayLike, ...], ConvSpec, Shape]:
        operands, options = self._arguments()
        if self.mode == "grad_weight" and self.layer.transposed:
            operands = operands[::-1]
        shape = options.pop("input_shape", None) or options.pop("weight_shape", None)
        spec = conv_spec(**options)._replace(prepared=self.mode == "prepared")
        return getattr(conv, self._function.upper()), (*operands, None, None), spec, shape

    def problem(self) -> Any:
        operation, inputs, spec, shape = self._request()
        return operation.describe(spec, shape, *map(describe, inputs[:2], operation.inputs), None, None, None).problem

    def prepared(self) -> Call:
        return dispatch.prepare(*self._request())

    def chosen(self) -> str:
        return self.prepared().choice.algorithm


@dataclass(frozen=True)
class ConvCase:
    name: str
    family: str
    layer: Layer

    def operands(self, settings: Settings) -> list[ArrayLike]:
        shapes = self.layer.input, self.layer.weight, self.layer.output
        return [settings.random(shape, seed) for seed, shape in enumerate(shapes)]

    def trial(self, settings: Settings) -> Trial:
        layer, wanted, arrays = self.layer, WANTED[settings.mode], self.operands(settings)
        operands = list(map(settings.operand, arrays))
        ours = OurCall(layer, settings.mode, settings.algorithm, *operands)
        contenders: dict[str, Contender] = {OURS: ours, "torch": partial(peers.pytorch, layer, wanted, *operands)}
        # The inference engines take constant weights, and float32 in one layout.
        if settings.mode == "prepared" and settings.dtype == FLOAT32 and not settings.channels_last:
            contenders |= {name: partial(engine, layer, *arrays[:2]) for name, engine in peers.ENGINES.items()}
        return Trial(layer.exact(wanted, *arrays), contenders, layer.flops, ours.chosen)


_up = partial(Layer, transposed=True)

_FAMILIES = {
    "dense": {
        "resnet-stem": Layer((1, 3, 224, 224), 64, 7, stride=2, padding=3),
        "resnet-3x3-56": Layer((1, 64, 56, 56), 64, 3, padding=1),
        "resnet-3x3-14": Layer((1, 256, 14, 14), 256, 3, padding=1),
        "resnet-3x3-7": Layer((1, 512, 7, 7), 512, 3, padding=1),
        "resnet-3x3-stride2": Layer((1, 128, 56, 56), 128, 3, stride=2, padding=1),
        "resnet-3x3-batch8": Layer((8, 128, 28, 28), 128, 3, padding=1),
        "resnet-1x1-reduce": Layer((1, 256, 56, 56), 64, 1),
        "resnet-1x1-expand": Layer((1, 256, 14, 14), 1024, 1),
        "vae-3x3": Layer((1, 128, 96, 96), 128, 3, padding=1),
        "vae-to-rgb": Layer((1, 128, 128, 128), 3, 3, padding=1),
        "vit-patches": Layer((1, 3, 224, 224), 768, 16, stride=16),
        "deeplab-dilated": Layer((1, 256, 33, 33), 256, 3, padding=6, dilation=6),
        "resnext-grouped": Layer((1, 128, 56, 56), 128, 3, padding=1, groups=32),
    },
    "depthwise": {
        "mobilenet-3x3": Layer((1, 144, 56, 56), 144, 3, padding=1, groups=144),
        "mobilenet-stride2": Layer((8, 96, 112, 112), 96, 3, stride=2, padding=1, groups=96),
        "efficientnet-5x5": Layer((8, 240, 28, 28), 240, 5, padding=2, groups=240),
        "convnext-7x7": Layer((4, 96, 56, 56), 96, 7, padding=3, groups=96),
        "replknet-31x31": Layer((1, 128, 56, 56), 128, 31, padding=15, groups=128),
        "mamba-k4": Layer((1, 1536, 1024), 1536, 4, padding=3, groups=1536),
        "conformer-k31": Layer((4, 256, 500), 256, 31, padding=15, groups=256),
    },
    "audio": {
        "whisper-first": Layer((1, 80, 3000), 384, 3, padding=1),
        "wav2vec2-first": Layer((1, 1, 80000), 512, 10, stride=5),
        "wav2vec2-stride2": Layer((1, 512, 2000), 512, 3, stride=2),
        "wav2vec2-position": Layer((1, 768, 250), 768, 128, padding=64, groups=16),
        "hifigan-dilated": Layer((1, 64, 16384), 64, 11, padding=25, dilation=5),
    },
    "transposed": {
        "hifigan-up8": _up((1, 512, 256), 256, 16, stride=8, padding=4),
        "encodec-up2": _up((1, 64, 24000), 32, 4, stride=2),
        "mimi-depthwise-up": _up((1, 512, 250), 512, 4, stride=2, groups=512),
        "dcgan-up": _up((8, 256, 8, 8), 128, 4, stride=2, padding=1),
        "unet-up": _up((1, 128, 64, 64), 64, 2, stride=2),
        "grouped-up": _up((1, 128, 48, 48), 128, 3, stride=2, padding=1, groups=4, output_padding=1),
        "unet3d-up": _up((1, 64, 16, 16, 16), 32, 2, stride=2),
    },
    "volume": {
        "unet3d-3x3x3": Layer((1, 32, 24, 32, 32), 32, 3, padding=1),
        "r3d-stem": Layer((1, 3, 8, 112, 112), 64, (3, 7, 7), stride=(1, 2, 2), padding=(1, 3, 3)),
        "x3d-depthwise": Layer((1, 108, 13, 20, 20), 108, 3, padding=1, groups=108),
    },
    "signal": {
        "fir-255-taps": Layer((1, 1, 480000), 1, 255, padding=127),
        "blur-1080p": Layer((1, 3, 1080, 1920), 3, 5, padding=2, groups=3),
        "sobel-bank": Layer((1, 1, 1024, 1024), 2, 3, padding=1),
    },
}

CASES = tuple(ConvCase(name, family, layer) for family, layers in _FAMILIES.items() for name, layer in layers.items())
