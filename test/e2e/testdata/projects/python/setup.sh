# An editable install in a virtual environment, of a Python that is not on PATH.
~/.pyenv/versions/3/bin/python3 -m venv --without-pip .venv
echo "$PWD/src" >"$(echo .venv/lib/*/site-packages)/calc.pth"
