// The gRPC server: its description, its token, its limits and the order of a session's requests.
import { createHash, randomUUID, timingSafeEqual } from "node:crypto";
import { promisify } from "node:util";
import { Server, ServerCredentials, status } from "@grpc/grpc-js";
import { fromJSON } from "@grpc/proto-loader";
import { InvalidArgument, StatusError } from "./errors.js";
import protocol from "./protocol.json" with { type: "json" };
import { hasMethods } from "./session.js";

const MAX_MESSAGE_BYTES = 128 * 2 ** 20;
const LOADER_OPTIONS = { longs: Number, enums: String, defaults: true, oneofs: true };

/** Serve the user's `Class` with sessions of `SessionType`, and print the address. */
export async function startServer(SessionType, Class, settings) {
  const missingMethod = SessionType.requiredMethods.find((name) => !hasMethods(Class, name));
  if (missingMethod) throw new TypeError(`${Class.name} has no method ${missingMethod}.`);
  const description = createDescription(SessionType, Class, settings);
  const sessions = new Set();

  const server = new Server({ "grpc.max_receive_message_length": MAX_MESSAGE_BYTES });
  server.addService(fromJSON(protocol, LOADER_OPTIONS)[`rlwire.v1.${SessionType.service}`], {
    describe(call, callback) {
      callback(findTokenError(call), { description });
    },
    async session(stream) {
      const session = new SessionType(Class, settings);
      try {
        await handleRequests(stream, session, sessions, description);
        stream.end();
      } catch (error) {
        if (stream.cancelled) return;
        if (!(error instanceof StatusError)) console.error(error);
        const code = error instanceof StatusError ? error.code : status.INTERNAL;
        stream.emit("error", { code, details: error?.message ?? String(error) });
      }
    },
  });

  const address = settings.address ?? process.argv[2] ?? "127.0.0.1:0";
  let port;
  try {
    port = await promisify(server.bindAsync).call(
      server,
      address,
      ServerCredentials.createInsecure(),
    );
  } catch (error) {
    console.error(`error: cannot listen on ${address}: ${error.message}`);
    process.exit(1);
  }
  const boundAddress = address.replace(/:0$/, `:${port}`);
  console.log(`listening on ${boundAddress}`);
  return { address: boundAddress, close: () => server.forceShutdown() };
}

function createDescription({ featureMethods }, Class, settings) {
  const { name = Class.name, version = "1", repeatable = true, isolated = false } = settings;
  const { maxLanes = 1024, maxSessions = 64 } = settings;
  const features = Object.keys(featureMethods).filter((feature) =>
    hasMethods(Class, ...featureMethods[feature]),
  );
  const instanceId = randomUUID();
  return { name, version, repeatable, isolated, maxLanes, maxSessions, features, instanceId };
}

/** Return an error unless the call has the token in RLWIRE_TOKEN, or that variable is empty. */
function findTokenError(call) {
  const token = process.env.RLWIRE_TOKEN?.trim();
  if (!token) return null;
  const hash = (text) => createHash("sha256").update(text).digest();
  const authorization = String(call.metadata.get("authorization"));
  if (timingSafeEqual(hash(authorization), hash(`Bearer ${token}`))) return null;
  return new StatusError(status.UNAUTHENTICATED, "it needs the token in its RLWIRE_TOKEN.");
}

/** Respond to each request on `stream`. `sessions` holds `session` until it has closed. */
async function handleRequests(stream, session, sessions, { maxLanes, maxSessions }) {
  const tokenError = findTokenError(stream);
  if (tokenError) throw tokenError;
  try {
    for await (const request of stream.iterator({ destroyOnReturn: false })) {
      const field = request.request ?? "";
      const handle = session[`handle${field.charAt(0).toUpperCase()}${field.slice(1)}`];
      if (!handle) throw new StatusError(status.UNIMPLEMENTED, "it lacks this request.");
      if ((field === "open") === sessions.has(session)) {
        throw new InvalidArgument("open must come first, and only once.");
      }
      if (field === "open") {
        checkCount("lanes in a session", request.open.seeds.length, maxLanes);
        checkCount("sessions", sessions.size + 1, maxSessions);
        sessions.add(session);
      }
      stream.write({ [field]: await handle.call(session, request[field]) });
    }
  } finally {
    await session.close().finally(() => sessions.delete(session));
  }
}

function checkCount(label, count, limit) {
  if (count < 1 || count > limit) {
    throw new StatusError(
      status.RESOURCE_EXHAUSTED,
      `it holds 1 to ${limit} ${label}, not ${count}.`,
    );
  }
}
