PYTHON ?= python3
export DEBIAN_FRONTEND := noninteractive
BIN := .venv/bin
PEERS := .venv-peers/bin

.PHONY: train test lint bench learn soak pin gl

train: .venv/ready
	$(BIN)/paceline train ppo CartPole-v1

test: lint gl
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow" $(ARGS)

lint: .venv/ready-to-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv-peers/ready gl
	cd benchmarks && ../$(PEERS)/pytest -q $(ARGS)

learn: .venv-peers/ready
	$(PEERS)/python benchmarks/learning.py $(ARGS)

soak: .venv/ready-to-test
	$(BIN)/python tests/soak.py $(ARGS)

.venv/ready: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/ready-to-test: .venv/ready
	$(BIN)/pip install -q -c constraints.txt -e '.[all,dev]'
	touch $@

.venv-peers/ready: pyproject.toml constraints.txt benchmarks/requirements.txt
	test -x $(PEERS)/pip || $(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install -q -c constraints.txt -r benchmarks/requirements.txt -e '.[all,dev]'
	touch $@

# dm_control's pictures need OSMesa and EGL. Root on Debian or Ubuntu gets them; anyone else is told.
GL_PACKAGES := libosmesa6 libegl1 libgl1-mesa-dri
gl:
	@if ! command -v dpkg >/dev/null || dpkg -s $(GL_PACKAGES) >/dev/null 2>&1; then :; \
	elif [ "$$(id -u)" = 0 ]; then apt-get update -qq && apt-get install -y -qq $(GL_PACKAGES) >/dev/null; \
	else echo "The tests that draw pictures need: sudo apt-get install $(GL_PACKAGES)"; fi

# Pin what is installed in .venv. After `pip install -U` there, this is how versions are raised.
pin:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
