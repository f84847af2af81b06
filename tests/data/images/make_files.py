"""Writes image files as cameras and editors save them, and what Pillow and transformers make of them.

python tests/data/images/make_files.py      (needs transformers 5.17.0 and pillow 11.3.0)

files.txt has each file's name, upright size and the CRC-32 of its RGB pixels on white. resized.txt has a size, a limit
on tokens, and the size and CRC-32 of what transformers' processor makes of `pattern` at that size.
"""

import io
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from transformers import Qwen2VLImageProcessorPil

HERE = Path(__file__).parent
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
SIZES = [(1, 1), (100, 50), (45, 130), (330, 250), (640, 480), (1280, 720), (1920, 1080), (4000, 20), (17, 3000)]
SHRUNK = [(2000, 1500, 256), (900, 2100, 1000), (8000, 40, 256)]
# What turns an upright image into one that is stored with each Exif orientation.
TURNS = ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE", "ROTATE_270"]


def pattern(width: int, height: int) -> Image.Image:
    """Ramps with sharp edges, as tests/vision/images_test.cpp makes them."""
    y, x, channel = np.indices((height, width, 3))
    return Image.fromarray(((x * (3 + channel) + y * (7 - 2 * channel) + (x // 5 ^ y // 3) * 41) % 256).astype("u1"))


def processor(max_tokens: int = 4096) -> Any:
    size = {"shortest_edge": 65536, "longest_edge": max_tokens * 1024}
    return Qwen2VLImageProcessorPil(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exif(orientation: int, endian: str = ">") -> bytes:
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F], tags[0x0112] = "A camera", orientation
    return tags.tobytes()


def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(values: np.ndarray, interlaced: bool = False) -> bytes:
    """The forms that Pillow does not write."""
    passes = [values[y::down, x::across] for x, y, across, down in ADAM7] if interlaced else [values]
    rows = b"".join(b"\0" + row.tobytes() for part in passes for row in part)
    head = struct.pack(">IIBB2xB", *values.shape[1::-1], 8 * values.itemsize, 2 * (values.ndim == 3), interlaced)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def variants() -> dict[str, bytes]:
    """Those whose names begin with `clean` show exactly the same picture."""
    clean = pattern(37, 22)
    stored = dict(enumerate((clean.transpose(Image.Transpose[turn]) for turn in TURNS), 2))
    clear = clean.convert("RGBA")
    clear.putalpha(Image.linear_gradient("L").resize(clean.size))
    palette, later = clean.quantize(60), {"save_all": True, "append_images": [ImageOps.invert(clean)]}
    turned = saved(stored[6], "PNG")
    files = {f"clean-orientation{n}.png": saved(image, "PNG", exif=exif(n)) for n, image in stored.items()}
    return files | {
        "clean.png": saved(clean, "PNG"),
        "clean-late-orientation.png": turned[:-12] + chunk(b"eXIf", exif(6, "<")[6:]) + turned[-12:],
        "clean-16-bits.png": png((np.array(clean).astype("u2") * 257).astype(">u2")),
        "clean-interlaced.png": png(np.array(clean), interlaced=True),
        "clean-opaque.png": saved(clean.convert("RGBA"), "PNG"),
        "clean-animated.png": saved(clean, "PNG", **later),
        "clean.webp": saved(clean, "WEBP", lossless=True),
        "clean-orientation8.webp": saved(stored[8], "WEBP", lossless=True, exif=exif(8)),
        "clean-animated.webp": saved(clean, "WEBP", lossless=True, **later),
        "grey.png": saved(clean.convert("L"), "PNG"),
        "grey-16-bits.png": png((np.array(clean.convert("L")).astype("u2") * 257).astype(">u2")),
        "grey-clear.png": saved(clear.convert("LA"), "PNG"),
        "one-bit.png": saved(clean.convert("1"), "PNG"),
        "clear.png": saved(clear, "PNG"),
        "clear-colour.png": saved(clean, "PNG", transparency=clean.getpixel((3, 3))),
        "palette-clear.png": saved(palette, "PNG", transparency=5),
        "photo.jpg": saved(clean, "JPEG"),
        "photo-orientation6.jpg": saved(stored[6], "JPEG", exif=exif(6, "<"), xmp=b"<x/>"),
        "progressive.jpg": saved(clean, "JPEG", progressive=True, subsampling=0),
        "grey.jpg": saved(clean.convert("L"), "JPEG"),
        "cmyk.jpg": saved(Image.merge("CMYK", [*clean.split(), clear.getchannel("A")]), "JPEG"),
        "lossy.webp": saved(clean, "WEBP"),
        "lossy-clear.webp": saved(clear, "WEBP"),
        "palette.gif": saved(palette, "GIF", interlace=False),
        "interlaced-clear.gif": saved(palette, "GIF", interlace=True, transparency=5),
        "animated.gif": saved(clean, "GIF", **later),
    }


def describe(image: Image.Image) -> str:
    return f"{image.width} {image.height} {zlib.crc32(image.tobytes())}"


def as_shown(file: bytes) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def as_processed(image: Image.Image, max_tokens: int) -> Image.Image:
    """Puts the processor's patches together again."""
    result = processor(max_tokens)(images=[image], return_tensors="np")
    _, rows, columns = result["image_grid_thw"][0]
    cells = result["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[:, :, :, :, :, 0]
    values = cells.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * 16, columns * 16, 3)
    return Image.fromarray(np.rint((values + 1) * 127.5).astype("u1"))


def main() -> None:
    files = variants()
    for name, file in files.items():
        (HERE / "files" / name).write_bytes(file)
    # Pillow clips 16-bit grey, so the 8-bit file says what that one shows.
    files["grey-16-bits.png"] = files["grey.png"]
    (HERE / "files.txt").write_text("".join(f"{name} {describe(as_shown(file))}\n" for name, file in files.items()))
    cases = [(*size, 4096) for size in SIZES] + SHRUNK
    lines = [f"{w} {h} {limit} {describe(as_processed(pattern(w, h), limit))}\n" for w, h, limit in cases]
    (HERE / "resized.txt").write_text("".join(lines))
    for name, size in {"wide": (100, 50), "tall": (45, 130), "large": (330, 250)}.items():
        pattern(*size).save(HERE / f"{name}.png", optimize=True)
    ImageOps.invert(pattern(100, 50)).save(HERE / "wide-inverted.png", optimize=True)


if __name__ == "__main__":
    main()
