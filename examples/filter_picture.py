"""Filter a synthetic colour picture with `faltung.ndimage`, and save the results side by side.

python examples/filter_picture.py docs/images/filters.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from faltung import ndimage


def street_lights(size=360):
    """Coloured tiles under a dark sky with bright points, as (height, width, 3) bytes."""
    rng = np.random.default_rng(3)
    rows, columns = np.indices((size, size))
    picture = np.stack([rows / size * 40, rows / size * 30, 30 + rows / size * 50], -1)
    tiles = rng.integers(40, 220, (size // 30, size // 30, 3))[rows // 30, columns // 30]
    skyline = rng.integers(size // 2, size - 40, size // 30)[columns // 30] // 30 * 30
    picture = np.where((rows >= skyline)[..., None], tiles, picture)
    for row, column in rng.integers((10, 10), (size // 2, size - 10), (14, 2)):
        picture[row : row + 3, column : column + 3] = 255, 255, rng.integers(235, 256)
    return picture.astype(np.uint8)


def main(path):
    photo = street_lights()
    bell = np.exp(-(np.linspace(-3, 3, 21) ** 2) / 2)
    bell /= bell.sum()
    blurred = ndimage.convolve1d(ndimage.convolve1d(photo, bell, 0, np.float32), bell, 1, np.uint8)

    sobel = np.outer([1, 2, 1], [-1, 0, 1])
    across, down = (ndimage.correlate(photo, kernel, np.float32, axes=(0, 1)) for kernel in (sobel, sobel.T))

    # A lens blurs light, not its encoded values, so highlights are expanded first.
    disc = np.hypot(*np.mgrid[-15:16, -15:16]) <= 15
    light = (photo / 255) ** 2.2 * np.where(photo.min(-1, keepdims=True) > 230, 40, 1)
    defocused = ndimage.convolve(light, disc / disc.sum(), axes=(0, 1))

    panels = {
        "input, uint8": photo,
        "Gaussian: convolve1d twice": blurred,
        "Sobel: correlate, 3x3": (np.hypot(across, down) / 400).clip(0, 1),
        "defocus: convolve, 31x31": defocused.clip(0, 1) ** (1 / 2.2),
    }
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(panel)
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    figure.savefig(path, dpi=90)
    print(f"wrote {path}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "filters.png")
