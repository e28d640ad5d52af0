"""Animates a picture. The video takes the picture's proportions.

python samples/image_to_video.py out/i2v cat.jpg "the cat stretches and yawns"
"""

import argparse

import thor_trt


def main() -> None:
    parser = argparse.ArgumentParser(description="Write video.mp4, which starts from an image.")
    parser.add_argument("bundle", help="an I2V or TI2V folder that `python -m export wan22` wrote")
    parser.add_argument("image", help="a JPEG, PNG, HEIC or other image file")
    parser.add_argument("prompt", help="what happens next")
    parser.add_argument("--steps", type=int, help="default: the model's")
    args = parser.parse_args()

    with thor_trt.WanPipeline(args.bundle, progress=True) as pipeline:
        frames = pipeline(args.prompt, image=args.image, steps=args.steps, seed=0)
    thor_trt.write_mp4(frames, "video.mp4", pipeline.fps)
    count, height, width, _ = frames.shape
    print(f"video.mp4: {count} frames of {width}x{height}")


if __name__ == "__main__":
    main()
