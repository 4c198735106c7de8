"""usage: gguf_converter.py CONVERTER FOLDER FLAGS... Runs llama.cpp's converter with this Python's transformers.

The converter reads the config through transformers, whose later releases rename the types of layers, such as Granite's
"attention". It would then take them for other layers, and write a file that won't load.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any


def main() -> None:
    from transformers import PreTrainedConfig

    del sys.argv[0]
    converter, folder = map(Path, sys.argv[:2])
    written = json.loads((folder / "config.json").read_bytes())
    layer_types = {key: written[key] for key in ("layer_types", "layers_block_type") if key in written}
    to_dict = PreTrainedConfig.to_dict

    def as_written(config: Any) -> dict[str, Any]:
        return to_dict(config) | (layer_types if config.model_type == written["model_type"] else {})

    setattr(PreTrainedConfig, "to_dict", as_written)  # noqa: B010 (mypy refuses the assignment)
    sys.path.insert(0, str(converter.resolve().parent))  # a checkout has modules beside it
    runpy.run_path(str(converter), run_name="__main__")


if __name__ == "__main__":
    main()
