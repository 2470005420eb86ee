# Each target makes the environment that it needs. The pinned ones need Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
# Without cached bytecode, every process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-trainers test-onedl test-mmseg test-mmpretrain test-mmcv test-oldest test-install lint
.PHONY: test-gpu benchmark benchmark-large

demo: .venv/ready
	$(BIN)/python examples/demo.py

# These start Lightning, transformers and accelerate, which are slow to import.
TRAINERS := tests/integrations/trainers

test: .venv/ready
	$(BIN)/pytest -n 2 -m "not slow and not install" --ignore $(TRAINERS)

test-slow: .venv/ready .venv-azurite/ready
	$(BIN)/pytest -n 2 -m slow --ignore $(TRAINERS)

test-trainers: .venv/ready
	$(BIN)/pytest -n 2 $(TRAINERS) -k "not mmcv"

test-onedl: .venv-onedl/ready
	.venv-onedl/bin/python -m pytest -n 2 tests/integrations/mmengine

test-mmseg: .venv-mmseg/ready
	.venv-mmseg/bin/python -m pytest -k mmseg \
		tests/integrations/mmengine/test_configs.py tests/plugins/swin_to_mm

test-mmpretrain: .venv-mmpretrain/ready
	.venv-mmpretrain/bin/python -m pytest tests/integrations/mmengine/test_openmmlab.py \
		tests/plugins/swin_to_mm/test_in_mmpretrain.py

test-mmcv: .venv-mmcv/ready
	.venv-mmcv/bin/python -m pytest tests/integrations/mmcv $(TRAINERS)/test_contract.py -k mmcv

test-oldest: .venv/ready .venv-oldest/ready
	.venv-oldest/bin/python -m pytest -n 2 -m "not slow" \
		tests/session tests/state tests/formats tests/storage tests/policy tests/tools tests/cli \
		tests/run/test_divergence.py tests/run/test_holding.py tests/plugins/policies \
		tests/test_secrets.py tests/test_torch_private.py tests/project/test_format1.py \
		--ignore tests/session/ranks --ignore tests/session/test_exact_resume.py \
		--ignore tests/storage/test_object_store.py --ignore tests/tools/test_places.py
	OLDEST_PYTHON=$(CURDIR)/.venv-oldest/bin/python $(BIN)/pytest tests/project/test_across_stacks.py

test-install: .venv/ready
	$(BIN)/pytest -n 2 -m install tests/project/test_install.py

# It needs a CUDA build of torch in .venv, and fails if that finds no GPU.
test-gpu: .venv/ready
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "No GPU.")'
	$(BIN)/pytest -k "cuda or training_stream"
	CKPTREG_OVERLAP=cuda $(BIN)/pytest -k "cuda or training_stream"
	$(BIN)/python benchmarks/gpu.py

# The DDP save is compared with that of this commit.
RELEASE := b464f5f
benchmark: .venv/ready .venv-s3/ready
	$(BIN)/python benchmarks/speed.py --chart docs/images/speed.svg
	$(BIN)/python benchmarks/ranks.py
	mkdir -p runs/release && git archive $(RELEASE) ckptreg | tar -x -C runs/release
	$(BIN)/python benchmarks/ddp.py runs/release

benchmark-large: .venv/ready .venv-s3/ready
	$(BIN)/python benchmarks/speed.py --size 5

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# torch brings its own dependencies, which differ by platform. All else is pinned in full.
# yapf, which mmengine imports, writes a cache at its first import. Two test workers would race on it.
.venv/ready: pyproject.toml requirements/torch.txt requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/torch.txt
	$(BIN)/pip install --quiet --no-deps -r requirements/dev.txt -e .
	$(BIN)/python -c "import yapf"
	touch $@

# A layer over .venv, which saves a second torch. Its own packages hide those of the same name.
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv-%/ready: requirements/%.txt .venv/ready
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-deps -r $<
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(@D)/bin/python $(SITE))/base.pth"
	touch $@

# mmcv 1.7.2 builds only with an older setuptools, which mmcv-base.txt holds.
.venv-mmcv/ready: requirements/torch.txt requirements/mmcv-base.txt requirements/mmcv.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet -r requirements/torch.txt
	$(@D)/bin/pip install --quiet --no-deps -r requirements/mmcv-base.txt -e .
	$(@D)/bin/pip install --quiet --no-deps --no-build-isolation -r requirements/mmcv.txt
	touch $@

.venv-oldest/ready: pyproject.toml requirements/oldest.txt
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge \
		python=3.10 pytorch-cpu=2.0.0 numpy=1.26 pip
	$(@D)/bin/python -m pip install --quiet -r requirements/oldest.txt -e .
	touch $@

# mmpretrain needs torchvision, of which PyPI has no CPU build.
.venv-mmpretrain/ready: pyproject.toml requirements/mmpretrain.txt
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge \
		python=3.11 pytorch-cpu=2.13.0 'torchvision=0.28.0=cpu*' numpy=2.4 setuptools=81 pip
	$(@D)/bin/python -m pip install --quiet --no-deps -r requirements/mmpretrain.txt
	$(@D)/bin/python -m pip install --quiet -e .
	touch $@

# Azure's emulator, for the tests of stores. It needs Node.js.
.venv-azurite/ready: requirements/azurite/package.json requirements/azurite/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)
	npm ci --prefix $(@D) --loglevel error --ignore-scripts --no-audit --no-fund
	touch $@

# An S3 server that is fast enough for the benchmarks, which moto's is not.
.venv-s3/ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels -c conda-forge \
		seaweedfs=4.18
	touch $@
