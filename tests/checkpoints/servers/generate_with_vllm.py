"""Has vLLM's CPU build serve an export, and saves its log probabilities for each given token.

Usage: `python generate_with_vllm.py FOLDER TOKEN...`. They go in the folder as `vllm.json`.
"""

import json
import sys
from pathlib import Path

import vllm

if __name__ == "__main__":
    folder, *tokens = sys.argv[1:]
    memory = {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.1, "max_model_len": 32}
    model = vllm.LLM(
        folder, skip_tokenizer_init=True, enforce_eager=True, max_logprobs=-1, **memory
    )
    wanted = vllm.SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    (result,) = model.generate([{"prompt_token_ids": [*map(int, tokens)]}], wanted)
    rows = [[row[token].logprob for token in sorted(row)] for row in result.prompt_logprobs[1:]]
    Path(folder, "vllm.json").write_text(json.dumps(rows))
