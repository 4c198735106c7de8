#!/usr/bin/env bash
# usage: install_cpu.sh DIR
# Builds an environment in DIR (Python 3.11, about 1.5 GB) in which launch.py runs SGLang on a plain CPU.
set -euo pipefail
dir=${1:?usage: install_cpu.sh DIR}
"${PYTHON:-python3}" -m venv "$dir"
"$dir/bin/python" -m pip install -q torch==2.13.0
"$dir/bin/python" -m pip install -q transformers==5.19.0 tokenizers==0.23.2 openai==2.8.0 sentencepiece==0.2.1 \
  apache-tvm-ffi==0.1.11 aiohttp fastapi uvicorn uvloop orjson msgspec pyzmq psutil pybase64 pillow requests \
  setproctitle einops partial_json_parser python-multipart prometheus-client xxhash dill jsonschema llguidance==1.7.6
# Without their dependencies, which are CUDA builds.
"$dir/bin/python" -m pip install -q --no-deps sglang==0.5.23 xgrammar==0.2.7 sglang-router==0.3.2
