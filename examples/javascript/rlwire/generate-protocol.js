// Writes protocol.json from the repository's .proto files, so that the package needs no others.
import { writeFileSync } from "node:fs";
import protobuf from "protobufjs"; // A dependency of @grpc/proto-loader.

const root = new protobuf.Root();
root.resolvePath = (_, path) => `${import.meta.dirname}/../../../protos/${path}`;
root.loadSync(["rlwire/v1/agent.proto", "rlwire/v1/environment.proto"]);
writeFileSync(`${import.meta.dirname}/protocol.json`, `${JSON.stringify(root)}\n`);
