PYTHON ?= python3
VENV ?= .venv
WORK ?= work
RUN ?= default
GPUS ?= $(shell $(BIN)/python -c 'import torch; print(torch.cuda.device_count())')

BIN = $(VENV)/bin
READY = $(VENV)/.installed
TAPJEPA = $(BIN)/python -m tapjepa
# Without the `--`, torchrun takes `--run` for its own `--run-path`.
TORCHRUN = $(BIN)/python -m tapjepa.commands.torchrun --standalone --nproc-per-node $(1) -m -- tapjepa
launch = $(if $(filter 0 1,$(1)),$(TAPJEPA),$(TORCHRUN))

quote = '$(subst ','\'',$(patsubst ~/%,$(HOME)/%,$(1)))'
option = $(if $(2),$(1) $(call quote,$(2)))
repeat = $(foreach value,$(2),$(call option,$(1),$(value)))
# DATA is one folder, which may have spaces in its name, or a list of folders.
ROOTS = $(call $(if $(shell test -d $(call quote,$(DATA)) && echo one),option,repeat),--data,$(DATA))
COMMON = $(call option,--work,$(WORK)) $(call repeat,--set,$(SET)) $(FLAGS)
SETTINGS = $(call option,--recipe,$(RECIPE))
INPUTS = $(ROOTS) $(call option,--annotations,$(ANNOTATIONS)) $(SETTINGS)

.PHONY: setup demo check extract train-probes submission report test test-slow test-oldest lint bench

setup: $(READY)

# pip leaves an editable install without bytecode, which every command and worker would then compile
# anew where PYTHONDONTWRITEBYTECODE is set.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[dev]'
	$(BIN)/python -m compileall -q tapjepa extract probe fuse
	touch $@

demo: $(READY)
	$(TAPJEPA) demo $(call repeat,--set,$(SET)) $(FLAGS)

check: $(READY)
	$(TAPJEPA) check $(INPUTS) $(COMMON)

extract: $(READY)
	$(call launch,$(GPUS)) extract $(INPUTS) $(COMMON)

train-probes: $(READY)
	$(call launch,$(GPUS)) train-probes $(call repeat,--run,$(RUN)) $(call option,--store,$(STORE)) $(SETTINGS) $(COMMON)

submission: $(READY)
	$(TAPJEPA) submission $(call repeat,--run,$(RUN)) $(COMMON)

report: $(READY)
	$(TAPJEPA) report $(call repeat,--run,$(RUN)) $(COMMON)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

# A few tests, with each library at the lowest version that pyproject.toml allows. Those libraries
# shadow the environment's own, whose pytest plugins would then not load. A build of torch is
# gigabytes, so the environment's torch is borrowed, and its lowest version is not tried.
OLDEST = $(VENV)/oldest
OLDEST_PINS = import tomllib; \
    needs = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]; \
    print(*(n.replace(">=", "==", 1) for n in needs if not n.startswith("torch>")), sep="\n")
OLDEST_TESTS = $(patsubst %,tests/test_%.py,downloads frames prediction recipe structure submission tutorials) \
    tests/test_report.py::test_the_report_needs_no_video

test-oldest: $(READY)
	rm -rf $(OLDEST)
	mkdir $(OLDEST)
	$(BIN)/python -c '$(OLDEST_PINS)' > $(OLDEST)/pins.txt
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $(OLDEST) -r $(OLDEST)/pins.txt
	PYTHONPATH=$(call quote,$(abspath $(OLDEST)):$(CURDIR)) $(BIN)/python -m pytest --disable-plugin-autoload $(OLDEST_TESTS)

lint: $(READY)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(READY)
	$(BIN)/python -m benchmarks $(FLAGS)
