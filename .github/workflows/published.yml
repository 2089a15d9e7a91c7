# Checks published checkpoints with their real weights. Each has a runner of its own, for the sake of its disk.
name: published

on:
  workflow_dispatch:
  schedule:
    - cron: "43 4 * * 3"

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        checkpoint:
          - Qwen/Qwen3.5-0.8B
          - ibm-granite/granite-4.0-h-350m
          - nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16
          - tiiuae/Falcon-H1-Tiny-90M-Instruct
          - ibm-ai-platform/Bamba-9B-v2
          - hazyresearch/JRT-360M-30B
          - hazyresearch/based-360M-30B
          - state-spaces/mamba2-130m
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: ./run published "$CHECKPOINT"
        env:
          CHECKPOINT: ${{ matrix.checkpoint }}
