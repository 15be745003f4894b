# Builds build/agent.jar from the system's libraries. On Debian, first:
#   apt install make default-jdk-headless protobuf-compiler protobuf-compiler-grpc-java-plugin \
#       libgrpc-java libprotobuf-java libnetty-java libperfmark-java \
#       libgoogle-common-protos-java libgeronimo-annotation-1.3-spec-java
PROTOS ?= $(firstword $(wildcard protos) ../../protos)
SOURCES := $(foreach name,task server agent,$(PROTOS)/rlwire/v1/$(name).proto)
LIBRARIES := $(addprefix grpc-,api context core netty protobuf protobuf-lite stub) \
	$(addprefix netty-,buffer codec codec-http codec-http2 common handler resolver transport) \
	protobuf guava perfmark-api proto-google-common-protos geronimo-annotation-1.3-spec
JARS := $(LIBRARIES:%=/usr/share/java/%.jar)

# The manifest lists the libraries, one to a line, so that `java -jar` finds them.
build/agent.jar: QLearningServer.java $(SOURCES)
	mkdir -p build/src
	protoc -I $(PROTOS) --java_out=build/src --grpc_out=build/src \
		--plugin=protoc-gen-grpc="$$(command -v grpc_java_plugin)" $(SOURCES)
	javac -encoding UTF-8 -nowarn -cp "$$(printf '%s:' $(JARS))" -d build/classes $< build/src/rlwire/v1/*.java
	{ echo 'Class-Path: '; printf '  %s\n' $(JARS); } > build/manifest
	jar cfme $@ build/manifest QLearningServer -C build/classes .
