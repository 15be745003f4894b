# Builds build/librlwire.a, and build/NAME from each NAME.cc. On Debian or Ubuntu, first:
#   apt install g++ make pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc
PROTOS ?= $(firstword $(wildcard protos) ../../protos)
OPTIMIZE ?= -O2
FLAGS := -std=c++17 -Ibuild $(shell pkg-config --cflags grpc++ protobuf)
LIBRARIES := $(shell pkg-config --libs grpc++ protobuf)
MESSAGES := task server agent environment
PROGRAMS := $(patsubst %.cc,build/%,$(wildcard *.cc))

all: $(PROGRAMS)

$(PROGRAMS): build/%: build/%.o build/librlwire.a
	$(CXX) $^ $(LIBRARIES) -o $@

# A program includes only rlwire.h, so it compiles without gRPC's headers.
$(PROGRAMS:=.o): build/%.o: %.cc rlwire/rlwire.h | build/generated
	$(CXX) -std=c++17 -Irlwire $(OPTIMIZE) -Wall -c $< -o $@

build/librlwire.a: $(addprefix build/rlwire/,server.o spaces.o batches.o v1/services.pb.o) \
		$(MESSAGES:%=build/rlwire/v1/%.pb.o)
	$(AR) rcs $@ $^

build/rlwire/%.o: rlwire/%.cc $(wildcard rlwire/*.h) build/generated
	$(CXX) $(FLAGS) $(OPTIMIZE) -Wall -c $< -o $@

# Arrays are sent as raw bytes, so generated code does little in a step and needs no optimization.
build/rlwire/v1/%.pb.o: build/generated
	$(CXX) $(FLAGS) -c $(@:.o=.cc) -o $@

# Both services are one file, so that gRPC's headers are parsed once for them.
build/generated: $(MESSAGES:%=$(PROTOS)/rlwire/v1/%.proto) Makefile
	mkdir -p build
	protoc -I $(PROTOS) --cpp_out=build --grpc_out=build \
		--plugin=protoc-gen-grpc="$$(command -v grpc_cpp_plugin)" $(filter %.proto,$^)
	cd build/rlwire/v1 && cat agent.grpc.pb.cc environment.grpc.pb.cc > services.pb.cc
	touch $@

.PHONY: all
