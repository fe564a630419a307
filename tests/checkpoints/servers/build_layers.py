"""Has vLLM or SGLang build models from exports and load their weights, with no GPU.

Usage: `python build_layers.py {vllm,sglang} FOLDER...`. Each folder gets a `SERVER.json`, with the
scheme of each layer and the parameters that no tensor filled, or else the server's error; and a
`SERVER.parameters`, with those of the integer layers. GPU libraries are stubs, and no kernel is
chosen or run.
"""

import contextlib
import importlib.abc
import importlib.machinery
import json
import pkgutil
import re
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch

STUBS = ("torchvision", "sgl_kernel", "flashinfer", "tvm_ffi", "torchaudio", "numba", "aiter")
KERNEL_CHOICE = re.compile(r"init_\w+_linear_kernel|select_\w+_moe_backend|choose_mp_linear_kernel")
# No weight or scale of the tiny models has this in all its bytes.
UNFILLED = 0x7F


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in STUBS:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __version__="99")

    def exec_module(self, module):
        pass


@contextlib.contextmanager
def vllm_model(folder, meeting):
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms._current_platform = CpuPlatform()
    CpuPlatform.check_and_update_config = mock.Mock()
    from vllm import config, distributed
    from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
    from vllm.model_executor.layers.quantization import compressed_tensors
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import registry

    config.model.processor_has_attr = mock.Mock(return_value=False)
    registry._run_in_subprocess = lambda function: function()
    for module in pkgutil.walk_packages(
        compressed_tensors.__path__, f"{compressed_tensors.__name__}."
    ):
        importlib.import_module(module.name)
    for module in [x for name, x in sys.modules.items() if name.startswith("vllm.model_executor")]:
        for name in filter(KERNEL_CHOICE.fullmatch, [*vars(module)]):
            choice = mock.MagicMock(__name__="stub")
            if "kernel" not in name:
                choice = WNA16MoEBackend.MARLIN if "wna16" in name else mock.MagicMock(), choice
            setattr(module, name, mock.Mock(return_value=choice))

    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32}
    whole = config.VllmConfig(model_config=config.ModelConfig(str(folder), **options))
    if not torch.distributed.is_initialized():
        # With no model named, it makes the group that later models' experts need.
        with config.set_current_vllm_config(config.VllmConfig()):
            distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
            distributed.initialize_model_parallel()
    with config.set_current_vllm_config(whole):
        yield initialize_model(whole)


@contextlib.contextmanager
def sglang_model(folder, meeting):
    from sglang.srt import distributed, runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers import dp_attention, quantization
    from sglang.srt.model_loader import loader
    from sglang.srt.server_args import ServerArgs

    if not torch.distributed.is_initialized():
        arguments = ServerArgs(model_path="dummy", device="cuda")
        runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(0))
        distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
        distributed.initialize_model_parallel()
        dp_attention.initialize_dp_attention(arguments)
        quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    config, loading = ModelConfig(str(folder)), LoadConfig()
    with mock.patch("torch.cuda.get_device_capability", return_value=(10, 0)):
        chosen = loader._get_quantization_config(config, loading)
        yield loader._initialize_model(config, loading, chosen)


def is_unfilled(x):
    """Whether a part of it is, as when a joined matrix lacks one of its own."""
    return (x.reshape(-1, 1).view(torch.uint8) == UNFILLED).all(1).float().mean() > 0.1


def describe(server, model, folder):
    for x in model.parameters():
        x.data.reshape(-1).view(torch.uint8).fill_(UNFILLED)
    model.load_weights(safetensors.torch.load_file(folder / "model.safetensors").items())
    schemes, unfilled, integers = {}, [], {}
    for name, layer in model.named_modules():
        own = dict(layer.named_parameters(name, recurse=False))
        if getattr(layer, "quant_method", None) and any(x.ndim > 1 for x in own.values()):
            schemes[name] = type(getattr(layer, "scheme", None) or layer.quant_method).__name__
            unfilled += [part for part, x in own.items() if is_unfilled(x.data)]
            if any(x.dtype in (torch.int32, torch.int8) for x in own.values()):
                integers |= {part: x.data.contiguous().clone() for part, x in own.items()}
    safetensors.torch.save_file(integers, folder / f"{server}.parameters")
    return {"schemes": schemes, "unfilled": unfilled}


def main(server, *folders):
    sys.meta_path.append(Stubs())
    torch.set_default_dtype(torch.bfloat16)
    build = {"vllm": vllm_model, "sglang": sglang_model}[server]
    with tempfile.TemporaryDirectory() as scratch:
        for folder in map(Path, folders):
            try:
                with build(folder, Path(scratch, "meeting").as_uri()) as model:
                    result = describe(server, model, folder)
            except Exception:
                result = {"error": traceback.format_exc()}
            (folder / f"{server}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
