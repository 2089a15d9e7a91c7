#!/usr/bin/env bash
# The pretraining comparison of docs/results/pretraining.md: 7 to 22 minutes for each model on one CPU core.
# usage: pretrain_small.sh jrt|based|gated-ssm|transformer OUTPUT_DIR VALIDATION_FILE TRAINING_FILE... [FLAG...]
set -euo pipefail
case "$1" in
  jrt) shape="num_hidden_layers=5 num_attention_heads=3" ;;
  based) shape="num_hidden_layers=5 num_attention_heads=3 intermediate_size=400" ;;
  gated-ssm) shape="num_hidden_layers=8 state_size=64" ;;
  transformer) shape="num_hidden_layers=5 num_attention_heads=3 intermediate_size=460" ;;
  *) echo "choose jrt, based, gated-ssm or transformer" >&2; exit 2 ;;
esac
# shellcheck disable=SC2086  # $shape is several words
OMP_NUM_THREADS=1 read-twice pretrain "$1" --output_dir "$2" --eval-data "$3" --data "${@:4}" \
  --train-tokenizer 4096 --set hidden_size=192 $shape \
  --per_device_train_batch_size 4 --max_steps 1100 --logging_steps 50 --save_steps 200 --resume
