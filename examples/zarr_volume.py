"""Smooth a Zarr volume four times larger than the memory of the Dask workers that filter it.

    python examples/zarr_volume.py [--worker-megabytes 500] [--ratio 4]

Needs `dask[distributed]` and `zarr`. The volume and the result go to a temporary folder, which is then removed.
"""

import argparse
import math
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster

from faltung import ndimage

WORKERS = 2
CHUNK = (32, 256, 256)
PLANE = (256, 512)


def layered_volume(depth):
    """A pattern that takes no time to make, and little room on disk."""
    z, y, x = (da.arange(size, chunks=chunk) for size, chunk in zip((depth, *PLANE), CHUNK, strict=True))
    z, y, x = ((axis % period * 40).astype(np.float32) for axis, period in ((z, 23), (y, 17), (x, 13)))
    return z[:, None, None] + y[:, None] + x


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--worker-megabytes", type=int, default=500, help="each worker's memory limit")
    parser.add_argument("--ratio", type=float, default=4, help="the volume's size over the memory of all workers")
    arguments = parser.parse_args()
    limit = arguments.worker_megabytes * 10**6
    depth = math.ceil(arguments.ratio * WORKERS * limit / (4 * math.prod(PLANE)) / CHUNK[0]) * CHUNK[0]
    bell = np.array([1, 4, 6, 4, 1]) / 16
    kernel = bell[:, None, None] * bell[:, None] * bell

    # The scheduler serves HTTP even without a dashboard, so that too stays on the loopback address.
    private = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=WORKERS, threads_per_worker=1, memory_limit=limit, host="127.0.0.1", scheduler_kwargs=private
        ) as cluster,
        Client(cluster),
    ):
        source, target = (str(Path(folder, name)) for name in ("volume.zarr", "smooth.zarr"))
        layered_volume(depth).to_zarr(source)

        volume = da.from_zarr(source)
        print(f"filtering {volume.nbytes / 1e6:,.0f} MB on {WORKERS} workers of {arguments.worker_megabytes} MB each")
        ndimage.convolve(volume, kernel).to_zarr(target)

        # Four chunks meet in this box.
        box = tuple(slice(edge - 8, edge + 8) for edge in (*CHUNK[:2], 100))
        inner = (slice(2, -2),) * 3
        expected = ndimage.convolve(zarr.open_array(source)[box], kernel)
        np.testing.assert_allclose(zarr.open_array(target)[box][inner], expected[inner], rtol=1e-5)
        print("the result matches the in-memory one where chunks meet")


if __name__ == "__main__":
    main()
