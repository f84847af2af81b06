"""Writes compressed_scales/model.safetensors: NVFP4 matrices with compressed scales, and as vLLM expands them.

Made with vLLM 0.36.0 and torch 2.13, which tests do not need.
"""

from importlib import import_module
from pathlib import Path

torch = import_module("torch")
save_file = import_module("safetensors.torch").save_file
decode = import_module("vllm.model_executor.layers.quantization.utils.nvfp4_utils").decode_csf_scale


def main() -> None:
    torch.manual_seed(0)
    tensors: dict[str, object] = {}
    # The first has more rows than one thread takes, and the second no exception.
    for name, rows, groups, count in (("tall", 288, 4, 60), ("wide", 16, 40, 0)):
        fixed = torch.randint(256, (rows // 16, 16 * (1 + groups // 2)), dtype=torch.uint8)
        fixed[:, :16] %= 112
        positions = torch.randperm(rows * groups)[:count]
        if count:
            positions = torch.cat([positions, torch.tensor([0, 256 * groups - 1, 256 * groups, rows * groups - 1])])
        positions = positions.unique()
        exceptions = (positions | torch.randint(127, positions.shape) << 24).to(torch.uint32)
        streams = {"nvfp4_csf_fixed": fixed, "nvfp4_csf_exceptions": exceptions}
        tensors |= {f"{name}.weight_scale.{part}": value for part, value in streams.items()}
        tensors[f"{name}.expanded"] = decode("csf", streams)
    folder = Path(__file__).parent / "compressed_scales"
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")


if __name__ == "__main__":
    main()
