# The tests need onnxruntime, which has no build for Python 3.15 yet. rlwire itself runs on both.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
# Generated code refuses a runtime older than its generator, so this is the oldest that we support.
GENERATOR := grpcio-tools==1.86.1
BUF := npx --yes @bufbuild/buf@1

.SILENT:
.PHONY: demo test test-slow test-all test-libraries lint docs reference pictures protos check-protos check-install benchmark

demo: .venv/installed
	$(BIN)/rlwire run --agent sarsa --env acrobot --spawn --runs 100 --episodes 20 \
		-A order=5 -A alpha=0.001 -A lambda=0.9 -A gamma=1 -A epsilon=0 -A traces=accumulating

test: .venv/installed-test
	$(BIN)/pytest -q -n 3 --dist worksteal -m "not slow"

test-slow: .venv/installed-test
	$(BIN)/pytest -q -n 3 --dist worksteal -m slow

test-all: .venv/installed-test
	$(BIN)/pytest -q -n 3 --dist worksteal

test-libraries: .venv/installed-test-libraries
	$(BIN)/pytest -q -n 2 tests/libraries

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-docs
	$(BIN)/python docs/tools/stage_site.py
	$(BIN)/python -m zensical build --clean --strict

reference: .venv/installed
	$(BIN)/python docs/tools/reference.py

pictures: .venv/installed
	$(BIN)/python docs/tools/pictures.py

check-install: .venv/installed-lint
	bash .ci/check-install

protos: .tools/installed
	.tools/bin/python -m grpc_tools.protoc -I protos --python_out=protos --pyi_out=protos \
		--grpc_python_out=protos protos/rlwire/v1/*.proto

check-protos: protos
	$(BUF) lint protos
	git diff --exit-code -- protos
	test -z "$$(git ls-files --others --exclude-standard protos)"

benchmark: .venv/installed-test-libraries
	$(BIN)/python benchmarks/compare.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

.tools/installed:
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet --disable-pip-version-check $(GENERATOR)
	touch $@
