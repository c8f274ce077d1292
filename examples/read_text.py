"""Read the text in a picture with RapidOCR. This script does not know of faltung.

    pip install ".[onnx]" rapidocr
    python examples/read_text.py [picture.png]         # on ONNX Runtime
    faltung run examples/read_text.py [picture.png]    # on faltung

Without a picture, it draws a page of its own.
"""

import sys
import timeit

import cv2
import numpy as np
import onnxruntime
from rapidocr import RapidOCR

LINES = ["The little house by the river", "has been empty for 27 years."]


def drawn_page():
    page = np.full((240, 800, 3), 255, np.uint8)
    for number, line in enumerate(LINES):
        cv2.putText(page, line, (30, 90 + 80 * number), cv2.FONT_HERSHEY_SIMPLEX, 1.4, (0, 0, 0), 2, cv2.LINE_AA)
    return page


if __name__ == "__main__":
    picture = sys.argv[1] if sys.argv[1:] else drawn_page()
    read = RapidOCR(params={"Global.log_level": "error"})
    print(*read(picture).txts or ["No text was found."], sep="\n")
    seconds = min(timeit.repeat(lambda: read(picture), number=1, repeat=3))
    print(f"{seconds * 1e3:.0f} ms on {onnxruntime.InferenceSession.__module__.partition('.')[0]}")
