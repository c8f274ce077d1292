"""Where a model's external data may lie."""

import os


def locate(model: str, location: str) -> str:
    """Return the path of a file that a model names. `ValueError` if it is no file in the model's folder."""
    file = os.path.realpath(os.path.join(os.path.dirname(model), location))
    # A hub's cache links both the model and its data into another folder.
    folders = os.path.realpath(os.path.dirname(model)), os.path.dirname(os.path.realpath(model))
    is_inside = any(os.path.join(file, "").startswith(os.path.join(each, "")) for each in folders)
    if os.path.isabs(location) or ".." in location.replace(os.sep, "/").split("/") or not is_inside:
        raise ValueError(f"its data, {location!r}, lies outside the model's folder")
    if not os.path.isfile(file):
        raise ValueError(f"its data, {location!r}, is not a file in the model's folder")
    return file
