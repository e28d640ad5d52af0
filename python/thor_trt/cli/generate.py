"""Make an MP4 from a prompt, or from an image and a prompt."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from thor_trt import command_line
from thor_trt.command_line import add_backend, add_bundle, checked_text, video_size
from thor_trt.models.wan import PRESETS


def add_options(parser: argparse.ArgumentParser) -> None:
    add_bundle(parser)
    add = parser.add_argument
    add(
        "--prompt",
        action="append",
        required=True,
        metavar="TEXT",
        help="what to show; repeat it for several videos with one load",
    )
    add(
        "--negative-prompt",
        metavar="TEXT",
        help="what guidance steers away from (default: Wan's own; '' for none)",
    )
    add(
        "--image",
        type=command_line.path,
        metavar="FILE",
        help="the first frame: JPEG, PNG, HEIC or any other usual format",
    )
    add(
        "--size",
        type=video_size,
        default=(None, None),
        metavar="WxH",
        help="in pixels (default: the model's, in the image's proportions)",
    )
    add("--frames", type=int, metavar="N", help="4n+1 (default: 81, or 121 for TI2V)")
    add(
        "--preset",
        type=str.lower,
        choices=(*PRESETS, "none"),
        metavar="P",
        help=f"one of {', '.join(PRESETS)}, or none (default: the bundle's)",
    )
    add("--steps", type=int, metavar="N", help="(default: the preset's, else 40 for A14B or 50)")
    add(
        "--guidance",
        type=_guidance,
        metavar="HIGH[,LOW]",
        help="for the high-noise and low-noise experts; 1 turns it off, and halves the time",
    )
    add("--shift", type=float, metavar="F", help="a larger one spends more steps at high noise")
    add("--sparsity", type=float, metavar="F", help="the share of attention to skip, below 1")
    add(
        "--dense-steps",
        type=int,
        metavar="N",
        help="steps before the sparsity starts (default: a third; 0 for weights trained sparse)",
    )
    add("--seed", type=int, metavar="N", help="(default: a random one, which is printed)")
    add_backend(parser)
    add(
        "-o",
        "--output",
        type=command_line.path,
        required=True,
        metavar="FILE.mp4",
        help="several prompts give FILE-1.mp4, FILE-2.mp4 and so on",
    )


def run(args: argparse.Namespace) -> int:
    from thor_trt.video.mp4 import check_destination, write_mp4
    from thor_trt.video.noise import choose_seed
    from thor_trt.video.pipeline import WanPipeline
    from thor_trt.video.prompts import clean_prompt

    for prompt in args.prompt:  # Or a bad one would show only after the videos before it.
        clean_prompt(checked_text(prompt, "--prompt"))
    checked_text(args.negative_prompt or "", "--negative-prompt")
    paths = _numbered(args.output, len(args.prompt))
    for path in paths:
        check_destination(path)
    pipeline = WanPipeline(args.bundle, args.backend, progress=True)
    seed = choose_seed(args.seed)
    for prompt, path in zip(args.prompt, paths, strict=True):
        frames = pipeline(
            prompt,
            args.negative_prompt,
            image=args.image,
            width=args.size[0],
            height=args.size[1],
            frames=args.frames,
            preset=args.preset,
            steps=args.steps,
            guidance=args.guidance,
            shift=args.shift,
            sparsity=args.sparsity,
            dense_steps=args.dense_steps,
            seed=seed,
        )
        start = time.perf_counter()
        write_mp4(frames, path, pipeline.fps)
        timings = pipeline.timings | {"MP4": time.perf_counter() - start}
        print(f"Wrote {path} with --seed {seed}.")
        for stage, seconds in (*timings.items(), ("total", sum(timings.values()))):
            print(f"  {stage:<13}{seconds:8.1f} s", flush=True)
    return 0


def _numbered(path: Path, count: int) -> list[Path]:
    if count == 1 or not path.suffix:
        return [path]
    digits = len(str(count))
    return [path.with_stem(f"{path.stem}-{n:0{digits}}") for n in range(1, count + 1)]


def _guidance(text: str) -> list[float]:
    try:
        return [float(scale) for scale in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no guidance; write 4 or 4,3") from None
