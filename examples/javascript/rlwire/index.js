// index.d.ts documents each export.
export { serveAgent } from "./agent.js";
export { serveEnvironment } from "./environment.js";
export { Diverged, InvalidArgument } from "./errors.js";
export { box, dict, discrete, multiBinary, multiDiscrete, text, tuple } from "./spaces.js";
