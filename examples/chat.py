"""Chats with SmolLM2-135M-Instruct in the terminal. The first run downloads 0.3 GB.

    python -m keras_gpubackend install-hub
    KERAS_BACKEND=gpubackend python examples/chat.py

To chat on a board, write a file for it, copy that and this script there, and run the second line:

    KERAS_BACKEND=gpubackend python examples/chat.py --quantize int8 --export chat.kgpu --profile rk3588
    python chat.py --file chat.kgpu

Ctrl-C stops a reply. Ctrl-D, or Ctrl-C at the prompt, ends the chat.
"""

import argparse
import contextlib

import keras_gpubackend

MAX_LENGTH = 2048


def turn(role, text):
    """Return one message in ChatML, the format on which the model was tuned."""
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def from_preset(args):
    import keras_hub

    model = keras_hub.models.CausalLM.from_preset(args.preset)
    if args.quantize:
        model.quantize(args.quantize, verbose=False)
    model.compile(sampler=args.sampler)
    model.preprocessor.sequence_length = MAX_LENGTH
    return model


def chat(model):
    # The preprocessor starts every prompt with this token.
    history = turn("system", "You are a helpful assistant.").removeprefix("<|im_start|>")
    while True:
        # Each prompt starts with the last one and its reply, so only the new message has to be read.
        prompt, reply = history + turn("user", input("> ")) + "<|im_start|>assistant\n", ""
        with contextlib.suppress(KeyboardInterrupt):
            for piece in keras_gpubackend.stream(model, prompt):
                print(piece, end="", flush=True)
                reply += piece
        print("" if reply else "(No reply. The chat may have reached the model's length: start a new one.)")
        history = f"{prompt}{reply}<|im_end|>\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--sampler", default="top_k", choices=["greedy", "top_k", "top_p"])
    parser.add_argument("--export", metavar="FILE", help="write the model to this file instead of chatting")
    parser.add_argument("--profile", help="the device to export for; by default, the one in use")
    parser.add_argument("--file", help="chat with an exported file, which needs no Keras")
    args = parser.parse_args()

    model = keras_gpubackend.load(args.file) if args.file else from_preset(args)
    if args.export:
        keras_gpubackend.export(model, args.export, profile=args.profile)
    else:
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            chat(model)


if __name__ == "__main__":
    main()
