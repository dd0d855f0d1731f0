.PHONY: bench fuzz

FUZZTIME ?= 20s

bench: ## Measure ADD, CHECK, ambient mode, connect(), the agent and rendering (root; BENCH=Add picks some)
	@hack/deps bench
	CGO_ENABLED=0 go test -tags bench -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -p 1 -timeout 30m ./test/bench ./internal/operator/render

fuzz: ## Run each fuzz target for FUZZTIME
	@git grep -oE '^func Fuzz[A-Za-z]+' -- '*_test.go' | while IFS=': ' read -r file _ target; do \
		CGO_ENABLED=0 go test -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) "./$${file%/*}" || exit; \
	done
