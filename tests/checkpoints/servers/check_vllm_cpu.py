"""vLLM's CPU build serves the exports for which an AVX-512 CPU has a kernel."""

import numpy as np
import pytest
import tiny_models as tiny
import vllm


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", x) for x in ("fp8_row", "int8_row", "int4_1x32", "uint4_1x128")]
    + [("qwen3", "fp8_tensor")],
)
def test_log_probabilities(kind, format, tmp_path):
    tensors = tiny.quantized(kind, format)
    tiny.save_expanded(tmp_path / "plain", kind, tensors)
    tiny.export(tmp_path / "export", kind, tensors, round_inputs=True)
    options = {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.1, "max_model_len": 32}
    options |= {"skip_tokenizer_init": True, "enforce_eager": True, "max_logprobs": -1}
    wanted = vllm.SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    server = vllm.LLM(str(tmp_path / "export"), **options)
    (result,) = server.generate([{"prompt_token_ids": tiny.TOKENS}], wanted, use_tqdm=False)

    served = [[row[token].logprob for token in sorted(row)] for row in result.prompt_logprobs[1:]]
    both = np.array([served, tiny.logits(tmp_path / "plain", kind)[:-1]])
    distance = tiny.distance(*(both - both.mean(-1, keepdims=True)))
    print(f"{distance:.1e} from the weights' own logits")
    # Inputs that are rounded to FP8 alone give about half of the first.
    assert distance < (0.1 if "fp8" in format else 0.03)
