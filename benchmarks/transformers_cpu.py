"""Time per token of `transformers` on a CPU at batch 1, to set beside `jaxllm bench latency`.

It needs PyTorch, and not jaxllm. Like `bench`, it times the gaps between streamed tokens.
"""

import argparse
import statistics
import time

import torch
import transformers


class Clock:
    """A streamer for `generate`, which gives it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--input-len", type=int, default=896)
    parser.add_argument("--output-len", type=int, default=256)
    args = parser.parse_args()
    for dtype in "float32", "bfloat16":
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        runs = []
        for _ in range(3):
            prompt, clock = torch.randint(model.config.vocab_size, (1, args.input_len)), Clock()
            length = {"min_new_tokens": args.output_len, "max_new_tokens": args.output_len}
            model.generate(prompt, do_sample=False, streamer=clock, **length)
            runs.append((clock.times[-1] - clock.times[0]) / (args.output_len - 1))
        print(f"{dtype}: {1e3 * statistics.median(runs):.2f} ms a token")


if __name__ == "__main__":
    main()
