# Every target installs what it needs under .venvs/. The hosts' pins conflict, so each has its own environment.
PYTHON ?= python3
VENVS := .venvs
UV := $(VENVS)/uv/bin/uv
DEV := $(VENVS)/dev/bin
HOSTS := llamafactory axolotl
HOST ?= llamafactory

# Axolotl needs Python 3.12. uv takes it from PATH or from pyenv, and downloads it when there is none.
PYENV_312 := $(lastword $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.12*/bin/python))
HOST_PYTHON ?= $(or $(PYENV_312),3.12)

export DO_NOT_TRACK := 1
# Without cached bytecode, every start of a host takes most of a minute.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-fast lint test-core test-older demo gpu bench-collate bench-speed bench-padding bench-overhead clean
.PHONY: bench-prefixes bench-packing bench-commands bench-output bench-hosts bench-sharing bench-families test-sweep test-models test-newest
.PHONY: bench-fused
.PHONY: bench-compiled bench-ulysses bench-modelled bench-recomputing bench-packs bench-calls bench-examples test-examples
.PRECIOUS: $(VENVS)/%/.ready

$(UV):
	$(PYTHON) -m venv $(VENVS)/uv
	$(VENVS)/uv/bin/pip install --quiet uv

# accelerate would bring torch, which this environment must not have.
$(VENVS)/dev/.ready: requirements/dev.txt requirements/test.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(HOST_PYTHON) $(@D)
	echo "torch; sys_platform == 'never'" > $(@D)/without-torch.txt
	$(UV) pip install --quiet --python $(@D) --overrides $(@D)/without-torch.txt -r $< -e .
	touch $@

$(VENVS)/%/.ready: requirements/%.txt requirements/test.txt requirements/torch.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(HOST_PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) -r $< -e .
	touch $@

# The longest jobs come first, so that both cores stay busy to the end.
test: $(VENVS)/dev/.ready
	$(MAKE) --jobs=2 --output-sync=target lint $(patsubst %,$(VENVS)/%/.ready,$(HOSTS) llamafactory-0.9.4)
	$(MAKE) --jobs=2 --keep-going --output-sync=target $(HOSTS:%=test-host-%) test-trainer-axolotl \
		$(HOSTS:%=test-simulated-%) test-older-llamafactory-0.9.4 test-core

test-fast: lint test-core $(VENVS)/$(HOST)/.ready
	$(VENVS)/$(HOST)/bin/pytest -q -m "not slow and not gpu" tests/trainer

lint: $(VENVS)/dev/.ready $(VENVS)/axolotl/.ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy --python-executable $(VENVS)/axolotl/bin/python
	$(DEV)/lint-imports

test-core: $(VENVS)/dev/.ready
	$(DEV)/pytest -q tests/core

# Long tests that only `make test-sweep` runs in this host. Those under tests/hosts still run in the other.
SWEEP_ONLY_axolotl := $(addprefix tests/hosts/test_,passes.py::test_on_two_ranks probe_on_ranks.py commands.py::test_compare \
	sharing.py::test_on_two_ranks $(addprefix memory.py::test_,on_two_ranks a_rank the_control large_gradients plan_foresees) \
	install.py::test_from_a_git_url commands.py::test_the_predicted_padding configs.py::test_the_fp8_file_trains \
	configs.py::test_a_compiled_model passes.py::test_on_one_rank $(addprefix forecast.py::test_the_,lengths_decide limit_that))
SWEEP_ONLY_llamafactory := tests/hosts/test_packs.py::test_on_two_ranks \
	'tests/llamafactory/test_launchers.py::test_each_rank_gets_smartpads_shapes[deepspeed]'
test-host-%: $(VENVS)/%/.ready
	OMP_NUM_THREADS=1 $(VENVS)/$*/bin/pytest -q -m "not gpu and not sweep and not only_$(filter-out $*,$(HOSTS))" --durations=5 \
		$(addprefix --deselect=,$(SWEEP_ONLY_$*)) tests/hosts tests/$*

test-trainer-%: $(VENVS)/%/.ready
	OMP_NUM_THREADS=1 $(VENVS)/$*/bin/pytest -q -m "not gpu and not sweep" --durations=5 tests/trainer tests/models

# The tests that need no host run in one environment only, outside the sweep.
SIMULATED_llamafactory := tests/gpu/test_hosts.py tests/gpu/test_plan.py
SIMULATED = OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(VENVS)/$(1)/bin/python -m harness.gpu
test-simulated-%: $(VENVS)/%/.ready
	$(call SIMULATED,$*) --if-possible pytest -q -m "not gpu" --durations=5 $(or $(SIMULATED_$*),tests/gpu)

# All tests in both hosts' environments, with every combination of loss, geometry, wrapper and model family.
test-sweep: $(HOSTS:%=$(VENVS)/%/.ready)
	for host in $(HOSTS); do OMP_NUM_THREADS=1 SMARTPAD_SWEEP=1 $(VENVS)/$$host/bin/pytest -q -m "not gpu" \
		tests/trainer tests/hosts tests/$$host || exit; done
	for host in $(HOSTS); do SMARTPAD_SWEEP=1 $(call SIMULATED,$$host) pytest -q -m "not gpu" tests/gpu || exit; done

# Every causal type in transformers, with and without smartpad. The tally becomes docs/models.md.
test-models: $(VENVS)/axolotl/.ready
	OMP_NUM_THREADS=1 SMARTPAD_SWEEP=1 SMARTPAD_MODELS_PAGE=docs/models.md \
		$(VENVS)/axolotl/bin/pytest -q --show-capture=no tests/models

# Upgrades on every run, because the environment would otherwise keep what was newest when it was built.
test-newest: $(VENVS)/newest/.ready
	$(UV) pip install --quiet --upgrade --python $(VENVS)/newest -r requirements/newest.txt
	$(UV) pip list --quiet --python $(VENVS)/newest | grep -E '^(accelerate|datasets|peft|torch|torchao|transformers|trl) '
	OMP_NUM_THREADS=1 $(VENVS)/newest/bin/pytest -q -m "not gpu" tests/trainer

test-older: $(VENVS)/llamafactory-0.9.4/.ready $(VENVS)/axolotl-0.19.0/.ready $(VENVS)/torch-2.4/.ready
	$(MAKE) --jobs=2 --keep-going --output-sync=target test-older-llamafactory-0.9.4 test-older-axolotl-0.19.0
	OMP_NUM_THREADS=1 $(VENVS)/torch-2.4/bin/pytest -q tests/older

# docs/support.md says why these cannot run.
LEFT_OUT_llamafactory-0.9.4 := neat_packing or train_sampling_strategy
test-older-%: $(VENVS)/%/.ready
	OMP_NUM_THREADS=1 $(VENVS)/$*/bin/pytest -q $(if $(LEFT_OUT_$*),-k "not ($(LEFT_OUT_$*))") \
		$(addprefix tests/hosts/test_,alignment.py exactness.py packing.py)

demo: $(VENVS)/$(HOST)/.ready
	$(VENVS)/$(HOST)/bin/python -m benchmarks.demo

# The hosts' source releases hold their example configs and demo data.
SOURCES := outputs/sources
$(SOURCES)/%: requirements/%.txt | $(UV)
	$(VENVS)/uv/bin/pip download --quiet --no-deps --no-binary $* --ignore-requires-python --dest $(SOURCES) $$(grep '^$*==' $<)
	mkdir -p $@ && tar -xzmf $(SOURCES)/$*-*.tar.gz --strip-components 1 -C $@ && rm $(SOURCES)/$*-*.tar.gz

$(SOURCES)/SmolLM2-135M: | $(VENVS)/llamafactory/.ready
	$(VENVS)/llamafactory/bin/hf download --quiet HuggingFaceTB/SmolLM2-135M --local-dir $@

test-examples: $(HOSTS:%=$(VENVS)/%/.ready) $(HOSTS:%=$(SOURCES)/%) $(SOURCES)/SmolLM2-135M
	for host in $(HOSTS); do $(call SIMULATED,$$host) pytest -q tests/examples || exit; done

# The README's table.
bench-examples: $(HOSTS:%=$(VENVS)/%/.ready) $(HOSTS:%=$(SOURCES)/%)
	for host in $(HOSTS); do $(VENVS)/$$host/bin/python -m benchmarks.examples --sources $(SOURCES) || exit; done

bench-collate: $(VENVS)/axolotl/.ready
	$(UV) pip install --quiet --python $(VENVS)/axolotl --no-deps fast-axolotl==0.2.0
	$(VENVS)/axolotl/bin/python -m benchmarks.collate --data "$(DATA)"

bench-speed bench-padding bench-commands bench-families bench-calls: bench-%: $(HOSTS:%=$(VENVS)/%/.ready)
	for host in $(HOSTS); do $(VENVS)/$$host/bin/python -m benchmarks.$* --data "$(DATA)" || exit; done

bench-packing: $(HOSTS:%=$(VENVS)/%/.ready)
	for host in $(HOSTS); do $(UV) pip install --quiet --python $(VENVS)/$$host --no-deps lightbinpack \
		&& $(VENVS)/$$host/bin/python -m benchmarks.packing --data "$(DATA)" || exit; done

bench-output: $(VENVS)/llamafactory/.ready
	$(VENVS)/llamafactory/bin/python -m benchmarks.output --data "$(DATA)"

bench-modelled: $(VENVS)/axolotl/.ready
	OMP_NUM_THREADS=1 $(VENVS)/axolotl/bin/python -m benchmarks.modelled $(ARGS)

bench-fused: $(VENVS)/axolotl/.ready
	$(VENVS)/axolotl/bin/python -m benchmarks.fused

bench-prefixes: $(VENVS)/axolotl/.ready $(SOURCES)/SmolLM2-135M
	OMP_NUM_THREADS=1 $(VENVS)/axolotl/bin/python -m benchmarks.prefixes $(ARGS)

bench-ulysses: $(VENVS)/llamafactory/.ready
	DS_ACCELERATOR=cpu $(VENVS)/llamafactory/bin/python -m benchmarks.ulysses

# On a GPU these take Llama's shapes, and otherwise a small one.
bench-hosts bench-sharing bench-compiled bench-recomputing bench-packs: bench-%: $(HOSTS:%=$(VENVS)/%/.ready)
	for host in $(HOSTS); do CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} \
		$(VENVS)/$$host/bin/python -m benchmarks.$* $(if $(DATA),--data "$(DATA)") || exit; done

bench-overhead: $(VENVS)/$(HOST)/.ready
	$(VENVS)/$(HOST)/bin/python -m benchmarks.attached --data "$(DATA)"
	$(VENVS)/$(HOST)/bin/python -m benchmarks.planning
	$(VENVS)/$(HOST)/bin/python -m benchmarks.planner
	$(VENVS)/$(HOST)/bin/python -m benchmarks.checking

# Set GPU_PYTHON to use an environment that already has transformers, accelerate and requirements/gpu*.txt.
GPU_PYTHON ?= $(VENVS)/gpu/bin/python
ON_A_GPU = CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(GPU_PYTHON)
GPU_READY = $(if $(filter $(VENVS)/gpu/%,$(GPU_PYTHON)),$(VENVS)/gpu/.built)
gpu:
	@if ! nvidia-smi -L 2>/dev/null | grep -q GPU; then \
	echo "No CUDA GPU was found. 'make bench-hosts' runs the hosts' benchmark on a tiny shape instead."; \
	else $(MAKE) --keep-going gpu-tests gpu-benchmarks; fi

# These compile against the installed torch, with nvcc. If one does not build, its tests fail and name it.
$(VENVS)/gpu/.built: requirements/gpu-built.txt $(VENVS)/gpu/.ready
	$(UV) pip install --quiet --python $(@D) ninja setuptools wheel
	-xargs -n 1 $(UV) pip install --quiet --python $(@D) --no-build-isolation < $<
	touch $@

.PHONY: gpu-tests gpu-benchmarks
gpu-tests: $(GPU_READY)
	$(ON_A_GPU) -m pytest -q -m "not simulated" --ignore tests/gpu/test_hosts.py --ignore tests/gpu/test_plan.py tests/gpu
	$(ON_A_GPU) -m pytest -q -m gpu tests/trainer/test_precisions.py

gpu-benchmarks: $(GPU_READY)
	$(ON_A_GPU) -m benchmarks.attached $(if $(DATA),--data "$(DATA)")
	$(ON_A_GPU) -m benchmarks.multiples $(if $(DATA),--data "$(DATA)")
	$(ON_A_GPU) -m benchmarks.checking
	$(MAKE) bench-hosts bench-recomputing bench-packs bench-sharing bench-compiled

clean:
	rm -rf $(VENVS) outputs
