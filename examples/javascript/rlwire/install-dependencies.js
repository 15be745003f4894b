// `npm install DIRECTORY` only links a directory outside the project, without its dependencies.
import { execSync } from "node:child_process";

try {
  import.meta.resolve("@grpc/grpc-js");
} catch {
  execSync("npm install --prefix . --ignore-scripts --no-package-lock --no-audit --no-fund", {
    cwd: import.meta.dirname,
  });
}
