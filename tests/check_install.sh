#!/usr/bin/env bash
# Install as a user would, from a wheel and then from a git URL, and use the package outside the checkout.
# Both are made from the last commit.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
export HF_DATASETS_CACHE=$folder/cache

"${PYTHON:-python3}" -m venv env
PATH=$folder/env/bin:$PATH
git clone --quiet "$repository" clone
pip wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone

cp "$repository/tests/format_1/v.mkv" .
echo '{"video": "v.mkv", "question": "What moves?", "answer": "Stripes."}' >video.jsonl

for source in wheels/*.whl "git+file://$repository"; do
    pip install --quiet "$source"
    hf-plm demo --training-steps 20
    hf-plm train --model hf-plm-demo/model --data video.jsonl --lora-rank 4 --output-dir run --overwrite
    hf-plm evaluate video.jsonl --model run --max-new-tokens 4 --html report.html
    pip uninstall --quiet --yes hf_plm
    echo "Works when installed from $source"
done
