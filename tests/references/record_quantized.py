"""Records small weights as each format's own library packs them, and as it unpacks them again.

It takes two environments with `torch`, because the older libraries clash with the newer. From
the repository's root:

    # compressed-tensors, nvidia-modelopt, autoawq, gptqmodel, transformers
    python tests/references/record_quantized.py
    # compressed-tensors 0.12, which still writes g_idx; auto-gptq; transformers 4
    python tests/references/record_quantized.py older

Each case is a safetensors file. `expected.{name}` is the library's reading of the weight `name`,
and the metadata has the config files and the library's version.
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent / "quantized"
GROUP = 32


def save(case, library, tensors, expected, files):
    tensors = tensors | {f"expected.{name}": weight.float() for name, weight in expected.items()}
    about = {"library": f"{library} {version(library)}", "files": files}
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, HERE / f"{case}.safetensors", {"about": json.dumps(about)})


def make_model(outputs=16, inputs=64, names=("up_proj",)):
    """Sizes vary by row and column, so that a misplaced scale shows."""
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({n: torch.nn.Linear(inputs, outputs, bias=False) for n in names})
    for layer in model.values():
        sizes = (torch.rand(outputs, 1) + 0.2) * torch.linspace(0.5, 2, inputs)
        layer.weight.data = (torch.randn(outputs, inputs) + 0.3) * sizes
    return model.requires_grad_(False)


def shuffled_groups(inputs):
    return (torch.randperm(inputs) // GROUP).int()


def extremes(weight, shape, rows, columns):
    """The least and the greatest of each block, in `shape`."""
    blocks = [block for strip in weight.split(rows) for block in strip.split(columns, 1)]
    return (torch.stack([pick(b) for b in blocks]).view(shape) for pick in (torch.min, torch.max))


def compressed(case, groups, kind=None, outputs=12, inputs=64, names=("up_proj",)):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = make_model(outputs, inputs, names)
    groups = {f"group_{i}": {"targets": ["Linear"]} | group for i, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for layer in model.values():
        args, weight = layer.quantization_scheme.weights, layer.weight
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.data = shuffled_groups(inputs)
            weight = weight[:, layer.weight_g_idx.argsort()]
        rows = outputs if args.strategy == "tensor" else 1
        block = args.block_structure or (rows, args.group_size or inputs)
        scale, zero = calculate_qparams(*extremes(weight, layer.weight_scale.shape, *block), args)
        layer.weight_scale.data = scale
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.25)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=kind)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        files = read_configs(folder)
    compressor.decompress_model(model)
    expected = {f"{name}.weight": layer.weight for name, layer in model.items()}
    save(case, "compressed-tensors", tensors, expected, files)


def read_configs(folder):
    paths = (Path(folder) / f"{name}config.json" for name in ("", "hf_quant_", "quantize_"))
    return {"config.json": {}} | {p.name: json.loads(p.read_text()) for p in paths if p.exists()}


def record_compressed():
    fp8, int8, int4 = {"type": "float"}, {"type": "int"}, {"type": "int", "num_bits": 4}
    channel, group = {"strategy": "channel"}, {"strategy": "group", "group_size": GROUP}
    token, zeros = {"strategy": "token", "dynamic": True}, {"symmetric": False}
    block = {"strategy": "block", "block_structure": [8, GROUP]}
    for case, weights, inputs, options in [
        ("fp8-static", fp8, fp8, {}),
        ("fp8-dynamic", fp8 | channel, fp8 | token, {}),
        ("fp8-naive", fp8 | channel, None, {}),
        ("fp8-block", fp8 | block, fp8 | group | {"dynamic": True}, {"inputs": 80}),
        ("int8", int8 | channel, int8 | token, {}),
        ("int8-packed", int8 | group, None, {}),
        ("int4", int4 | group, None, {}),
        ("int4-zeros", int4 | group | zeros, None, {}),
        ("int4-channel", int4 | channel | zeros, None, {"inputs": 45}),
        ("int4-naive", int4 | group | zeros, None, {"kind": "naive-quantized"}),
    ]:
        groups = [{"weights": weights, "input_activations": inputs}]
        compressed(f"compressed-{case}", groups, **options)
    groups = [{"weights": int4 | group}, {"weights": int8 | channel, "targets": ["re:down"]}]
    compressed("compressed-mixed", groups, names=("up_proj", "down_proj"))


def record_modelopt():
    """A whole model goes through its exporter. One layer's attention is kept."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import QUANTIZATION_FP8, from_quantized_weight

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, architectures=["LlamaForCausalLM"]
    )
    recipe = mtq.utils.update_quant_cfg_with_kv_cache_quant(
        mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"]
    )
    model = transformers.LlamaForCausalLM(config)
    mtq.quantize(model, recipe, lambda model: model(torch.arange(16)[None]))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        tensors, files = load_file(f"{folder}/model.safetensors"), read_configs(folder)
        tensors = {name: t.clone() for name, t in tensors.items() if "self_attn" in name}
    expected = {
        name: from_quantized_weight(t, tensors[f"{name}_scale"], QUANTIZATION_FP8, torch.float32)
        for name, t in tensors.items()
        if name.endswith(".weight")
    }
    save("modelopt", "nvidia-modelopt", tensors, expected, files)


def record_fp8():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for case, block in ("fp8-block", (8, GROUP)), ("fp8-tensor", None):
        config = transformers.FineGrainedFP8Config(weight_block_size=block)
        quantizer = SimpleNamespace(quantization_config=config)
        tensors = Fp8Quantize(quantizer).convert(make_model().state_dict())
        parts = {name.removeprefix("up_proj."): tensor for name, tensor in tensors.items()}
        expected = Fp8Dequantize(quantizer).convert(parts, full_layer_name="up_proj.weight")
        files = {"config.json": {"quantization_config": config.to_dict()}}
        save(case, "transformers", tensors, expected, files)


def record_awq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, settings = make_model(32), SimpleNamespace(group_size=GROUP, zero_point=True, w_bit=4)
    layer = model.up_proj
    layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight)
    packed = model.up_proj = WQLinear_GEMM.from_linear(layer, 4, GROUP, False, scales.T, zeros.T)
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
    config = {"quantization_config": AwqConfig(q_group_size=GROUP).to_transformers_dict()}
    save(
        "awq", "autoawq", model.state_dict(), {"up_proj.weight": weight.T}, {"config.json": config}
    )


def round_for_gptq(layer, quantizer, config):
    """Rounds in place. Gives the scales, zero points and groups that `pack` takes."""
    inputs, scales, zeros = layer.in_features, [], []
    groups = torch.arange(inputs).int() // (GROUP if config.group_size > 0 else inputs)
    groups = shuffled_groups(inputs) if config.desc_act else groups
    for group in groups.unique():
        part = layer.weight[:, groups == group]
        quantizer.find_params(part, weight=True)
        layer.weight[:, groups == group] = quantizer.quantize(part)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return torch.cat(scales, 1), torch.cat(zeros, 1), groups


def record_gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer
    from gptqmodel.utils import model as versions

    for case, changes in {
        "v1-zeros": {"sym": False},
        "v2-desc-act": {"sym": False, "desc_act": True, "format": "gptq_v2"},
        "one-group": {"group_size": -1},
        "int8": {"bits": 8, "desc_act": True},
    }.items():
        config = QuantizeConfig(**{"bits": 4, "group_size": GROUP, "desc_act": False} | changes)
        model, quantizer = make_model(32), Quantizer(config)
        model.up_proj.weight[2].abs_()  # a zero point of 0, which v1 cannot lower
        quantizer.configure(perchannel=True)
        rounded = round_for_gptq(model.up_proj, quantizer, config)
        packed = TorchLinear(config.bits, config.group_size, config.sym, config.desc_act, 64, 32)
        packed.pack_original(model.up_proj, *rounded)
        model.up_proj = packed
        if is_v1 := config.format == "gptq":
            versions.convert_gptq_v2_to_v1_format_module(packed, config)
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        if is_v1:
            versions.convert_gptq_v1_to_v2_format_module(packed, config.bits, torch.int32)
        packed.scales = packed.scales.float()
        packed._init_wf_unsqueeze_buffers()
        settings = {name: value for name, value in config.to_dict().items() if name != "meta"}
        files = {"config.json": {"quantization_config": settings}}
        expected = {"up_proj.weight": packed.dequantize_weight().T}
        save(f"gptq-{case}", "gptqmodel", tensors, expected, files)


def record_auto_gptq():
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.modeling._utils import pack_model
    from auto_gptq.quantization import Quantizer

    config = BaseQuantizeConfig(bits=4, group_size=GROUP, desc_act=True)
    model, quantizer = make_model(32), Quantizer()
    quantizer.configure(4, perchannel=True)
    rounded = round_for_gptq(model.up_proj, quantizer, config)
    pack_model(model, {"up_proj": (quantizer, *rounded)}, 4, GROUP, desc_act=True)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        files = read_configs(folder)
    expected = {"up_proj.weight": model.up_proj(torch.eye(64)).T}
    save("gptq-auto", "auto-gptq", model.state_dict(), expected, files)


if __name__ == "__main__":
    if sys.argv[1:] == ["older"]:
        reordered = {"num_bits": 4, "group_size": GROUP, "strategy": "group", "actorder": "group"}
        compressed("compressed-int4-g-idx", [{"weights": reordered}], "pack-quantized")
        record_auto_gptq()
    else:
        record_compressed()
        record_modelopt()
        record_fp8()
        record_awq()
        record_gptqmodel()
