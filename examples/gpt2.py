"""Continues each prompt with pretrained GPT-2, through KerasHub. The first run downloads 0.5 GB.

    pip install --no-deps keras-hub
    pip install grain huggingface_hub regex safetensors sentencepiece "tokenizers<1"
    KERAS_BACKEND=gpubackend python examples/gpt2.py "The history of the telescope begins"

`--no-deps` leaves out TensorFlow, which this does not need.
"""

import argparse

import keras_hub

import keras_gpubackend


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--length", type=int, default=64, help="tokens in all, with those of the prompt")
    parser.add_argument("--sampler", default="top_k", choices=["greedy", "top_k", "top_p", "beam"])
    parser.add_argument("--preset", default="hf://openai-community/gpt2", help="or a folder")
    args = parser.parse_args()

    model = keras_hub.models.CausalLM.from_preset(args.preset)
    model.compile(sampler=args.sampler)
    # Optional. KerasHub compiles this only on the backends it knows, and would read each prompt op by op.
    model.generate_function = keras_gpubackend.jit(model.generate_step)
    for prompt in args.prompts:
        print(model.generate(prompt, max_length=args.length), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
