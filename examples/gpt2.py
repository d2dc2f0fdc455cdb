"""Continues each prompt with pretrained GPT-2, through KerasHub. The first run downloads 0.5 GB.

python -m keras_gpubackend install-hub
KERAS_BACKEND=gpubackend python examples/gpt2.py "The history of the telescope begins"
KERAS_BACKEND=gpubackend python examples/gpt2.py --quantize int8 --learn "Zorb is a red moon." "Zorb is"
"""

import argparse

import keras
import keras_hub


def learn(model, texts, steps):
    """Fine-tune with LoRA. The other weights are frozen, and get no gradients or optimizer state."""
    model.backbone.enable_lora(rank=4)
    model.compile(optimizer=keras.optimizers.Adam(1e-2), sampler=model.sampler)
    model.preprocessor.sequence_length = 32
    model.fit(texts, epochs=steps, verbose=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--length", type=int, default=64, help="the most tokens, including the prompt")
    parser.add_argument("--sampler", default="top_k", choices=["greedy", "top_k", "top_p", "beam"])
    parser.add_argument(
        "--preset", default="hf://openai-community/gpt2", help="a KerasHub preset, or a folder"
    )
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--learn", action="append", metavar="TEXT", help="a short text to fine-tune on first")
    parser.add_argument("--steps", type=int, default=20, help="the number of fine-tuning steps")
    args = parser.parse_args()

    model = keras_hub.models.CausalLM.from_preset(args.preset)
    if args.quantize:
        model.backbone.quantize(args.quantize)
    model.compile(sampler=args.sampler)
    if args.learn:
        learn(model, args.learn, args.steps)
    for prompt in args.prompts:
        print(model.generate(prompt, max_length=args.length), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
