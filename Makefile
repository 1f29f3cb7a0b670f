GO ?= go
GOLANGCI_LINT_VERSION := v2.12.2
GOLANGCI_LINT ?= bin/tools/golangci-lint-$(GOLANGCI_LINT_VERSION)
NFPM_VERSION := v2.48.0
NFPM := bin/tools/nfpm-$(NFPM_VERSION)

PREFIX ?= /usr/local
# Any other prefix keeps its configuration to itself, so installing there needs no root.
SYSCONFDIR ?= $(if $(filter /usr /usr/local,$(PREFIX:%/=%)),/etc,$(PREFIX)/etc)

# The packages' version. The programs always report internal/version.Number.
VERSION ?= $(shell sed -n 's/^.* Number = "\(.*\)"$$/\1/p' internal/version/version.go)
ARCHES ?= amd64 arm64
DIST ?= dist
SEED ?= 1
FUZZTIME ?= 15s
ROUNDS ?= 3
# More flags for `go test`, such as -v.
TESTFLAGS ?=
# The date in man pages and packages, so that one commit always gives the same bytes.
SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || date +%s)

# Whatever compiles under these shares one build cache.
AS_BUILT = CGO_ENABLED=0 GOFLAGS="$$($(GO) env GOFLAGS) -trimpath"
# guest-agent/deepsleep.go gives the reason for the tag and the last flag.
BUILD = $(AS_BUILT) $(GO) build -tags deepsleep -ldflags='-s -w -checklinkname=0'
LAYOUT = DESTDIR='$(DESTDIR)' PREFIX='$(PREFIX)' SYSCONFDIR='$(SYSCONFDIR)' packaging/install.sh
MANGEN = SOURCE_DATE_EPOCH=$(SOURCE_DATE_EPOCH) $(AS_BUILT) $(GO) run ./cmd/agent-runner/internal/mangen
# Starts a recipe that works in a directory of its own, $$tmp.
IN_TMP = set -e; tmp=$$(mktemp -d); trap 'rm -rf "$$tmp"' EXIT
# These have code for one architecture, or make system calls by number.
PER_ARCH := ./jail ./guest-agent/... ./internal/sys/spawn
# Vetting is lint's work, and would be done again for each set of flags.
TEST = $(GO) test -vet=off -count=1 $(TESTFLAGS)
TEST_HOST = $(AS_BUILT) $(TEST) -tags testhost -timeout 90m -v ./test/host
# The official TypeScript client, for a test that is skipped without it.
MCP_CLIENT := test/e2e/testdata/mcpclient
LINT_TAGS := deepsleep,testhost,packaging
# Makes a target if a command succeeds, and otherwise says that it is skipped.
IF_FOUND = +@if ($(1)) >/dev/null 2>&1; then $(MAKE) --no-print-directory $(2); else echo "SKIPPED $(2), since this fails: $(1)"; fi

# The race detector needs a C compiler.
RACE ?= $(if $(shell command -v cc),-race)

.PHONY: build install uninstall packages test test-go test-faults fuzz test-packages test-host bench bench-microvm lint lint-go clean

build: ## Leave the static programs in bin/.
	$(BUILD) -o bin/ ./cmd/*

install: build ## Install under DESTDIR and PREFIX. It keeps an existing configuration, and starts nothing.
	$(IN_TMP); $(MANGEN) "$$tmp"; $(LAYOUT) install bin "$$tmp"

uninstall: ## Remove what install wrote, but the configuration.
	$(LAYOUT) uninstall

packages: $(NFPM) ## Leave a deb and an rpm for each of ARCHES in DIST.
	$(IN_TMP); $(MANGEN) "$$tmp"; \
	for arch in $(ARCHES); do \
		GOARCH=$$arch $(BUILD) -o "$$tmp/$$arch/" ./cmd/*; \
		NFPM='$(abspath $(NFPM))' VERSION='$(VERSION)' DIST='$(DIST)' SOURCE_DATE_EPOCH=$(SOURCE_DATE_EPOCH) \
			packaging/package.sh $$arch "$$tmp/$$arch" "$$tmp"; \
	done

test: test-go ## Run the tests. Those that need root, uv, npm or a newer Python are left out without them, and say so.
	$(call IF_FOUND,$(UV) python find '>=3.11',test-python)
	$(call IF_FOUND,command -v npm && $(UV) python find '$(E2B_PYTHON)',test-e2b)

test-go: $(if $(shell command -v npm),$(MCP_CLIENT)/node_modules) ## Run the tests that are in Go.
	$(TEST) $(RACE) -timeout 25m ./...

test-faults: ## Kill processes, fill disks and flood the daemon at full length, as root. `test` has a short round. SEED repeats a run.
	$(TEST) -timeout 60m -v ./test/e2e -run '^TestFaults' -faults.kills 200 -faults.jobs 20000 -faults.huge -faults.seed $(SEED)

fuzz: ## Run each fuzz target for FUZZTIME. `test` runs only their seeds.
	git grep -o '^func Fuzz[A-Za-z]*' -- '*_test.go' | while IFS=' :' read -r file _ target; do \
		$(GO) test -vet=off -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) "./$${file%/*}" </dev/null || exit; \
	done

test-packages: packages ## Check the packages and `make install`, in scratch directories.
	ARCHES='$(ARCHES)' DIST='$(abspath $(DIST))' $(AS_BUILT) $(TEST) -tags packaging -timeout 20m -v ./test/packaging

test-host bench-microvm: ARCHES = $(shell $(GO) env GOHOSTARCH)

test-host: packages ## Install the deb in an emulated Debian host, and test it there. REQUIRE_FIRECRACKER=1 forbids skipping the microVMs. ONLY=Test/step runs one.
	$(TEST_HOST) $(if $(ONLY),-run TestHost -only "$$ONLY") $(if $(filter-out 0,$(REQUIRE_FIRECRACKER)),-require-firecracker)

bench: build ## Measure speed against bubblewrap, git and cp, as root. ONLY is a regexp for the measurements. AGAINST=DIR compares with the programs there, in ROUNDS turns.
	$(AS_BUILT) $(GO) run ./test/bench -only '$(ONLY)' -against '$(AGAINST)' -rounds $(ROUNDS)

bench-microvm: packages ## Compare warm and cold microVMs in that host. It needs Firecracker on PATH.
	$(TEST_HOST) -run TestHost -require-firecracker -microvm-bench

lint: lint-go lint-python lint-javascript ## Type-check, and lint.

# The linter's cache holds paths, so findings from another checkout would miss their nolint comments.
lint-go: export GOLANGCI_LINT_CACHE = $(CURDIR)/bin/tools/lint-cache
lint-go: $(GOLANGCI_LINT)
	GOARCH=amd64 $(AS_BUILT) $(GO) vet -tags $(LINT_TAGS) ./...
	GOARCH=arm64 $(AS_BUILT) $(GO) vet $(PER_ARCH)
	$(AS_BUILT) $(GOLANGCI_LINT) run --build-tags $(LINT_TAGS) ./...

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/bin/tools $(AS_BUILT) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
	mv bin/tools/golangci-lint $@

$(NFPM):
	GOBIN=$(CURDIR)/bin/tools $(AS_BUILT) $(GO) install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)
	mv bin/tools/nfpm $@

%/node_modules: %/package-lock.json
	cd $* && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error

include python.mk

clean:
	rm -rf bin dist $(MCP_CLIENT)/node_modules $(E2B)/js/node_modules
