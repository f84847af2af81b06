#!/usr/bin/env python3
"""Measures what a 1920 x 1080 screenshot adds to the time to the first token, and times transformers' tower beside it.

tools/time_images.py build/outrider 35b.gguf --width 2048 [-- FLAG...]

It serves the model with a made-up tower of the published size, and prints JSON with medians in milliseconds. Each
screenshot is new, and the clock runs from the request's first byte. transformers is timed if it is installed.
"""

import argparse
import base64
import http.client
import itertools
import json
import statistics
import struct
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import make_tower
import numpy as np
from serving import serving

WIDTH, HEIGHT = 1920, 1080
Message = dict[str, Any]


def screenshot(seed: int) -> str:
    """A data URL of a PNG with lines of small glyphs and a photograph, of about half a megabyte."""
    rng = np.random.default_rng(seed)
    glyphs = rng.choice(np.array([250, 250, 250, 150, 30], "u1"), (64, 18, 8))
    glyphs[:20] = glyphs[:, :5] = 250
    text = glyphs[rng.integers(64, size=(HEIGHT // 18, WIDTH // 8))].transpose(0, 2, 1, 3).reshape(HEIGHT, WIDTH)
    pixels = np.repeat(text[..., None], 3, 2)
    pixels[100:500, 1200:1800] = rng.integers(-3, 4, (400, 600, 3)).cumsum(1) + 128
    rows = np.insert(np.diff(pixels, axis=1, prepend=np.uint8(0)).reshape(HEIGHT, -1), 0, 1, axis=1)  # the Sub filter
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", WIDTH, HEIGHT, 8, 2),
        b"IDAT" + zlib.compress(rows.tobytes(), 3),
        b"IEND",
    ]
    file = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + file).decode()


def post(address: str, messages: list[Message], **fields: Any) -> tuple[float, http.client.HTTPResponse]:
    body = json.dumps({"messages": messages, "temperature": 0, **fields}).encode()
    connection = http.client.HTTPConnection(address)
    connection.connect()
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return start, response


def first_token(address: str, messages: list[Message]) -> float:
    start, response = post(address, messages, max_tokens=1)
    response.read()
    return 1000 * (time.perf_counter() - start)


def first_turn(seed: int, image: str | None) -> list[Message]:
    parts: list[Message] = [{"type": "image_url", "image_url": {"url": image}}] if image else []
    return [
        {"role": "system", "content": f"{seed} {image is None} " + "You operate a computer. " * 20},
        {"role": "user", "content": [*parts, {"type": "text", "text": "What is on the screen?"}]},
    ]


def two_turns(address: str, messages: list[Message]) -> tuple[float, float]:
    later = [{"role": "assistant", "content": "An editor."}, {"role": "user", "content": "Which file is open?"}]
    return first_token(address, messages), first_token(address, messages + later)


def longest_gap(address: str, messages: list[Message]) -> float:
    """Between the tokens of another stream, while this request is read."""
    _, stream = post(address, first_turn(-1, None), max_tokens=100_000, ignore_eos=True, stream=True)
    events = (time.perf_counter() for line in stream if line.startswith(b"data:"))
    times = [list(itertools.islice(events, 50))[-1]]
    with stream, ThreadPoolExecutor(1) as other:
        request = other.submit(first_token, address, messages)
        times += itertools.takewhile(lambda _: not request.done(), events)
    return 1000 * max(b - a for a, b in itertools.pairwise(times))


def time_transformers(tower: make_tower.Tower, output: int) -> float | None:
    """The tower alone, in BF16, from patches that are already on the GPU."""
    try:
        import torch
        from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionConfig, Qwen3_5VisionModel
    except ImportError:
        return None
    sizes = {"hidden_size": tower.width, "num_heads": tower.heads, "intermediate_size": tower.feed_forward}
    config = Qwen3_5VisionConfig(depth=tower.blocks, out_hidden_size=output, **sizes)
    with torch.device("cuda"), torch.no_grad():
        model = Qwen3_5VisionModel._from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
        patches, grid, times = torch.randn(68 * 120, 1536, dtype=torch.bfloat16), torch.tensor([[1, 68, 120]]), []
        for _ in range(6):
            start = time.perf_counter()
            model(patches, grid_thw=grid)
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outrider")
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for outrider serve")
    parser.add_argument("--width", type=int, default=2048, help="of the model's embeddings")
    parser.add_argument("--tower", choices=make_tower.TOWERS, default="large")
    parser.add_argument("--repeat", type=int, default=5)
    args = parser.parse_intermixed_args()
    tower = make_tower.TOWERS[args.tower]
    images = [screenshot(seed) for seed in range(args.repeat + 2)]
    with tempfile.TemporaryDirectory() as scratch:
        make_tower.write(tower, args.width, mmproj := Path(scratch) / "mmproj.gguf")
        with serving(Path(args.outrider), [args.model, "--mmproj", str(mmproj), *args.flags]) as port:
            at = f"127.0.0.1:{port}"
            runs = [
                two_turns(at, first_turn(seed, None)) + two_turns(at, first_turn(seed, image))
                for seed, image in enumerate(images[1:])
            ]
            gap = longest_gap(at, first_turn(-2, images[0]))
            text_gap = longest_gap(at, [{"role": "user", "content": "A long prompt. " * 500}])
    text, next_text, seen, resent = (statistics.median(times) for times in zip(*runs[1:], strict=True))
    figures = {
        "png_kilobytes": len(images[0]) * 3 / 4000,
        "text": text,
        "with_image": seen,
        "image_adds": seen - text,
        "very_first_image_adds": runs[0][2] - text,
        "next_turn_text": next_text,
        "next_turn_with_image": resent,
        "resent_image_adds": resent - next_text,
        "longest_gap_beside_an_image": gap,
        "longest_gap_beside_text": text_gap,
    }
    print(json.dumps({name: round(figure, 1) for name, figure in figures.items()}), flush=True)
    print(json.dumps({"transformers_tower": time_transformers(tower, args.width)}))


if __name__ == "__main__":
    main()
