"""Writes integers/: a matrix in each integer form, packed and restored by the library that defines the form.

model.safetensors has each form's tensors, and every seventh column of its values. forms.json has its configuration.
Made with gptqmodel 7.7, autoawq 0.2.7, auto-round 0.16, compressed-tensors 0.21 and torch 2.13, which tests do not
need.
"""

import json
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

torch = import_module("torch")
ROWS = 32
Form = tuple[str, dict[str, Any], dict[str, Any], Any]  # the name, the configuration, the tensors, and their values


def import_part(name: str, *bare_packages: str) -> Any:
    """These packages' own initialisation imports every model that they know, and much else."""
    for package in bare_packages:
        spec = find_spec(package) if package not in sys.modules else None
        if spec is not None:
            sys.modules[package] = module_from_spec(spec)
    return import_module(name)


def layer(bits: int, group: int, columns: int, lowest_zero: int | None = 0) -> tuple[Any, Any, Any]:
    """A linear layer that its scales and zero points hold exactly. Without a lowest zero point it is symmetric."""
    shape = (ROWS, -(-columns // group))
    scales = (torch.randn(shape).sign() * torch.exp2(torch.rand(shape) * 9 - 13)).half().float()
    middle = torch.full(shape, 2 ** (bits - 1))
    zeros = middle if lowest_zero is None else torch.randint(lowest_zero, 2**bits, shape)
    of_column = torch.arange(columns) // group
    linear = torch.nn.Linear(columns, ROWS, bias=False)
    linear.weight.data = (torch.randint(0, 2**bits, (ROWS, columns)) - zeros[:, of_column]) * scales[:, of_column]
    return linear, scales, zeros


def tensors_of(packed: Any) -> dict[str, Any]:
    names = ("qweight", "qzeros", "scales", "g_idx")
    return {name: getattr(packed, name).clone() for name in names if hasattr(packed, name)}


def gptq() -> Iterator[Form]:
    linears = import_module("gptqmodel.nn_modules.qlinear.torch")
    versions = import_module("gptqmodel.utils.model")
    for name, bits, group, columns, lowest_zero, version in (
        ("gptq_symmetric", 4, 128, 256, None, "gptq"),
        ("gptq_asymmetric", 4, 32, 96, 0, "gptq"),
        ("gptq_v2", 4, 64, 192, 0, "gptq_v2"),
        ("gptq_by_row", 4, -1, 160, 0, "gptq"),
        ("gptq_2_bits", 2, 128, 256, 0, "gptq"),
        ("gptq_3_bits", 3, 32, 64, 0, "gptq"),
        ("gptq_8_bits", 8, 128, 256, None, "gptq"),
    ):
        size = group if group > 0 else columns
        linear, scales, zeros = layer(bits, size, columns, lowest_zero)
        packed = linears.TorchLinear(bits, group, lowest_zero is None, False, columns, ROWS)
        packed.pack_original(linear, scales, zeros, torch.arange(columns, dtype=torch.int32) // size)
        if version == "gptq":
            versions.convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
        stored = tensors_of(packed)
        if version == "gptq":
            versions.convert_gptq_v1_to_v2_format_module(packed, bits, torch.int32)
        packed.scales = packed.scales.float()
        values = packed.dequantize_weight().T
        assert torch.equal(values, linear.weight)
        config = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": version}
        yield name, config, stored, values


def restored_awq(packed: Any, group: int) -> Any:
    utils = import_part("awq.utils.packing_utils", "awq")
    return utils.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T


def awq() -> Iterator[Form]:
    linears = import_part("awq.modules.linear.gemm", "awq", "awq.modules.linear")
    linear, scales, zeros = layer(4, 128, 256)
    packed = linears.WQLinear_GEMM.from_linear(linear, 4, 128, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
    yield "awq", config, tensors_of(packed), restored_awq(packed, 128)


def auto_round() -> Iterator[Form]:
    export = import_module("auto_round.export.export_to_autoround.export")
    for name, packing, bits, group, columns, lowest_zero in (
        ("autoround_gptq", "auto_round:auto_gptq", 4, 128, 320, 1),
        ("autoround_8_bits", "auto_round:auto_gptq", 8, 32, 64, None),
        ("autoround_own", "auto_round", 4, 32, 64, 0),
        ("autoround_awq", "auto_round:auto_awq", 4, 64, 128, 0),
    ):
        linear, scales, zeros = layer(bits, group, columns, lowest_zero)
        kind = export.dynamic_import_quant_linear_for_packing(packing, bits, group, lowest_zero is None)
        if packing.endswith("awq"):
            packed = kind.from_linear(linear, bits, group, scales=scales.T, zeros=zeros.T, device="cpu")
            stored, values = tensors_of(packed), restored_awq(packed, group)
        else:
            packed = kind(bits, group, columns, ROWS, bias=False, g_idx=columns % group != 0)
            packed.device = "cpu"
            packed.pack(linear, scales, zeros, None, device="cpu")
            stored = {part: tensor for part, tensor in tensors_of(packed).items() if part != "g_idx"}
            packed.scales = packed.scales.float()
            values = packed(torch.eye(columns)).T
        assert torch.equal(values, linear.weight)
        # The configuration states the usual layer; those of 8 bits are exceptions to it.
        yield name, {"quant_method": "auto-round", "bits": 4, "packing_format": packing}, stored, values


def compressed_tensors() -> Iterator[Form]:
    compressor = import_module("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(
        "pack-quantized"
    )
    quantization = import_module("compressed_tensors.quantization")
    for name, bits, group, columns, lowest_zero, scale_type in (
        ("compressed_symmetric", 4, 32, 96, None, torch.bfloat16),
        ("compressed_asymmetric", 4, 128, 256, 0, torch.float16),
        ("compressed_by_row", 4, None, 96, 0, torch.bfloat16),
        ("compressed_8_bits", 8, 128, 128, None, torch.bfloat16),
    ):
        linear, scales, zeros = layer(bits, group or columns, columns, lowest_zero)
        weights = quantization.QuantizationArgs(
            num_bits=bits, symmetric=lowest_zero is None, group_size=group, strategy="group" if group else "channel"
        )
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
        state = {"weight": linear.weight.data, "weight_scale": scales.to(scale_type)}
        stored = compressor.compress(state | {"weight_zero_point": (zeros - 2 ** (bits - 1)).to(torch.int8)}, scheme)
        values = compressor.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, scheme)["weight"]
        groups = {"group_0": scheme.model_dump(mode="json", include={"weights"})}
        yield name, {"quant_method": "compressed-tensors", "config_groups": groups}, stored, values


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    tensors: dict[str, Any] = {}
    lines = []
    for name, config, stored, values in (*awq(), *auto_round(), *compressed_tensors(), *gptq()):
        tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in stored.items()}
        tensors[f"{name}.seventh_columns"] = values[:, ::7].contiguous()
        lines.append(f'"{name}": ' + json.dumps({"quantization_config": config}))
    folder = Path(__file__).parent / "integers"
    folder.mkdir(exist_ok=True)
    import_module("safetensors.torch").save_file(tensors, folder / "model.safetensors")
    (folder / "forms.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
