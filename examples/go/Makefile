# Builds build/NAME from each NAME/main.go, with the system's Go libraries. On Debian or Ubuntu, first:
#   apt install make golang-go golang-google-grpc-dev golang-github-golang-protobuf-1-5-dev \
#       protobuf-compiler protoc-gen-go protoc-gen-go-grpc
# Elsewhere, `make with-modules` fetches the libraries as Go modules.
PROTOS ?= $(firstword $(wildcard protos) ../../protos)
SOURCES := $(foreach name,task server agent environment,$(PROTOS)/rlwire/v1/$(name).proto)
PROGRAMS := $(patsubst %/main.go,%,$(wildcard */main.go))
MODULE := build/src/rlwire

build/programs: $(wildcard $(PROGRAMS:=/*.go)) build/generated
	GO111MODULE=off GOPATH="$(CURDIR)/build:/usr/share/gocode" CGO_ENABLED=0 \
		go build -o build/ $(PROGRAMS:%=./%)
	touch $@

with-modules: build/generated
	mkdir -p $(MODULE)/cmd && cp -R $(PROGRAMS) $(MODULE)/cmd
	cd $(MODULE) && (test -f go.mod || go mod init rlwire) && go mod tidy && go build -o ../../ ./cmd/...

# The generated package is rlwire/v1, so the library around it has the import path rlwire.
build/generated: $(SOURCES) $(wildcard rlwire/*.go)
	mkdir -p $(MODULE) && rm -f $(MODULE)/*.go && cp rlwire/*.go $(MODULE)
	protoc -I $(PROTOS) --go_out=build/src --go-grpc_out=build/src $(SOURCES)
	touch $@

.PHONY: with-modules
