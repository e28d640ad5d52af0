"""Runs one transformer call of a Wan bundle on random inputs.

python samples/denoise_step.py out/miniature
"""

import argparse

import numpy as np

import thor_trt


def main() -> None:
    parser = argparse.ArgumentParser(description="Run one transformer call on random inputs.")
    parser.add_argument("bundle", help="a folder that `python -m export wan22` wrote")
    parser.add_argument("--channels", type=int, default=16, help="36 for I2V, 48 for TI2V")
    parser.add_argument("--text-width", type=int, default=128, help="4096 for a released model")
    args = parser.parse_args()

    random = np.random.default_rng(0)
    transformer = thor_trt.load(args.bundle)["transformer"]
    outputs = transformer(
        hidden_states=random.standard_normal((1, args.channels, 3, 16, 24)),
        timestep=900,
        encoder_hidden_states=random.standard_normal((1, 512, args.text_width)),
    )
    velocity = np.asarray(outputs["sample"])
    print(f"velocity {velocity.shape}, standard deviation {velocity.std():.3f}")


if __name__ == "__main__":
    main()
