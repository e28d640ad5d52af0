"""Makes a video for each prompt, with one load of the model.

python samples/text_to_video.py out/t2v "a red fox runs through snow" "waves at dusk"
"""

import argparse

import thor_trt


def main() -> None:
    parser = argparse.ArgumentParser(description="Write video-1.mp4, video-2.mp4 and so on.")
    parser.add_argument("bundle", help="a T2V or TI2V folder that `python -m export wan22` wrote")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--steps", type=int, help="default: the model's")
    args = parser.parse_args()

    with thor_trt.WanPipeline(args.bundle, progress=True) as pipeline:
        for number, prompt in enumerate(args.prompts, 1):
            frames = pipeline(prompt, steps=args.steps, seed=0)
            thor_trt.write_mp4(frames, f"video-{number}.mp4", pipeline.fps)
            print(f"video-{number}.mp4: denoised in {pipeline.timings['denoising']:.1f} s")


if __name__ == "__main__":
    main()
