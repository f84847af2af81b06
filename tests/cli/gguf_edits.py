"""Copies of a GGUF model with some keys or tensors changed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

ARCHITECTURE = "general.architecture"


@dataclass
class EditedGguf:
    keys: dict[str, tuple[Any, list[gguf.GGUFValueType]]]
    tensors: dict[str, tuple[np.ndarray, gguf.GGMLQuantizationType]]

    @classmethod
    def read(cls, path: Path) -> "EditedGguf":
        reader = gguf.GGUFReader(path)
        return cls(
            {name: (f.contents(), f.types) for name, f in reader.fields.items() if not name.startswith("GGUF.")},
            {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors},
        )

    def copy(self) -> "EditedGguf":
        return EditedGguf(dict(self.keys), dict(self.tensors))

    def _own(self, key: str) -> str:
        return f"{self.keys[ARCHITECTURE][0]}.{key}"

    def setting(self, key: str) -> Any:
        return self.keys[self._own(key)][0]

    def set(self, key: str, value: Any) -> None:
        self.keys[self._own(key)] = value, self.keys[self._own(key)][1]

    def values(self, name: str) -> np.ndarray:
        return np.array(gguf.dequantize(*self.tensors[name]), dtype=np.float32)

    def store(self, name: str, values: np.ndarray) -> None:
        """As floats, so that no rounding comes on top of the change."""
        self.tensors[name] = np.ascontiguousarray(values, dtype=np.float32), gguf.GGMLQuantizationType.F32

    def mtp_tensors(self) -> list[str]:
        return [name for name in self.tensors if name.startswith(f"blk.{self.setting('block_count') - 1}.")]

    def split_mtp(self) -> tuple["EditedGguf", "EditedGguf"]:
        """The model without its MTP block, and the companion that llama.cpp's converter would write for it."""
        trunk, companion, block = self.copy(), self.copy(), self.mtp_tensors()
        trunk.tensors = {name: tensor for name, tensor in self.tensors.items() if name not in block}
        trunk.set("block_count", self.setting("block_count") - 1)
        del trunk.keys[self._own("nextn_predict_layers")]
        companion.tensors = {
            name: t for name, t in self.tensors.items() if name in block or not name.startswith("blk.")
        }
        return trunk, companion

    def write(self, path: Path) -> Path:
        writer = gguf.GGUFWriter(path, self.keys[ARCHITECTURE][0])
        for name, (value, types) in self.keys.items():
            if name != ARCHITECTURE:
                writer.add_key_value(name, value, types[0], types[1] if len(types) > 1 else None)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
