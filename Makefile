GO ?= go
GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT := bin/tools/golangci-lint-$(GOLANGCI_LINT_VERSION)

# The race detector needs a C compiler.
RACE ?= $(if $(shell command -v cc),-race)

.PHONY: build test lint clean

build: ## Leave the three static programs in bin/.
	CGO_ENABLED=0 $(GO) build -trimpath -ldflags='-s -w' -o bin/ ./cmd/...

test: ## Run the tests. Those that need root are skipped without it, and say so.
	$(GO) test $(RACE) -count=1 ./...

lint: $(GOLANGCI_LINT) ## Type-check for both architectures, and lint.
	GOARCH=amd64 $(GO) vet ./...
	GOARCH=arm64 $(GO) vet ./...
	$(GOLANGCI_LINT) run ./...

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/bin/tools $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
	mv bin/tools/golangci-lint $@

clean:
	rm -rf bin dist
