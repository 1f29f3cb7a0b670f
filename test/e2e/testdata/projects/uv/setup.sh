(
  mkdir "$REGISTRY/answer" "$REGISTRY/answer-1.dist-info"
  cd "$REGISTRY"
  echo 'ANSWER = 42' >answer.py
  printf 'Metadata-Version: 2.1\nName: answer\nVersion: 1\n' >answer-1.dist-info/METADATA
  printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >answer-1.dist-info/WHEEL
  printf 'answer.py,,\n' >answer-1.dist-info/RECORD
  python3 -m zipfile -c answer/answer-1-py3-none-any.whl answer.py answer-1.dist-info
)
printf '[[tool.uv.index]]\nurl = "%s"\ndefault = true\n[tool.uv]\npython-downloads = "never"\n' "$URL" >>pyproject.toml
echo ~/.pyenv/versions/3/bin/python3 >.interpreter
uv sync -q --python "$(cat .interpreter)"
