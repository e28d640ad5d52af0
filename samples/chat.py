"""Asks a Qwen bundle two questions. The second turn reuses the state of the first.

python samples/chat.py out/qwen
"""

import argparse

import thor_trt


def main() -> None:
    parser = argparse.ArgumentParser(description="Hold a conversation of two turns.")
    parser.add_argument("bundle", help="a folder that `python -m export qwen3-next` wrote")
    with thor_trt.LanguageModel(parser.parse_args().bundle) as model:
        converse(model)


def converse(model: thor_trt.LanguageModel) -> None:
    messages = []
    for question in ("Why is the sky blue?", "And at sunset?"):
        print(f"> {question}")
        messages.append({"role": "user", "content": question})
        answer = model.chat(messages, seed=0)
        for piece in answer:
            print(piece, end="", flush=True)
        print(f"\n{answer.summary()}")
        messages.append(answer.message)


if __name__ == "__main__":
    main()
