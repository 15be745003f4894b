// What the sessions of agents and environments share: lanes, messages and snapshots.
import { status } from "@grpc/grpc-js";
import { decodeArray } from "./batches.js";
import { InvalidArgument, StatusError } from "./errors.js";
import { Options } from "./options.js";
import { Random } from "./random.js";

export const FIRST = 1;
export const MID = 2;
export const TERMINATED = 3;
export const TRUNCATED = 4;

/** Return whether the instances of `Class` have all of the methods `names`. */
export function hasMethods(Class, ...names) {
  return names.every((name) => typeof Class.prototype[name] === "function");
}

/**
 * Holds one instance of the user's class in each lane. A method whose name is "handle" and a field
 * of the request, such as `handleStep`, returns the same field of the response.
 */
export class Session {
  /** Each has `instance`, `random`, `isInEpisode`, and `savedState`, which snapshots include. */
  lanes = [];

  constructor(Class, settings) {
    this.Class = Class;
    this.settings = settings;
    this.hasSnapshots = hasMethods(Class, "getSnapshot", "setSnapshot");
  }

  /** Construct the lanes. `extendContext(lane)` returns the role's part of each context. */
  openLanes({ options: texts, seeds }, extendContext) {
    const options = new Options(texts);
    let shared;
    const getShared = (create) => (shared ??= create());
    for (const seed of seeds) {
      const lane = { random: new Random(seed), seed, isInEpisode: false, savedState: {} };
      const context = { options, random: lane.random, seed, getShared, ...extendContext(lane) };
      lane.instance = new this.Class(context);
      this.lanes.push(lane);
      options.rejectUnread();
    }
    return options.effective;
  }

  get snapshotSupport() {
    return `SNAPSHOT_SUPPORT_${this.hasSnapshots ? "BETWEEN_EPISODES" : "UNSPECIFIED"}`;
  }

  /** Return the lane `index`, whose instance must have the methods `methodNames`. */
  getLane(index, ...methodNames) {
    if (!hasMethods(this.Class, ...methodNames)) {
      throw new StatusError(status.UNIMPLEMENTED, `it lacks ${methodNames.join(" and ")}.`);
    }
    if (!this.lanes[index]) {
      const lastIndex = this.lanes.length - 1;
      throw new InvalidArgument(`this session has lanes 0 to ${lastIndex}, not ${index}.`);
    }
    return this.lanes[index];
  }

  /** Return the lanes that the int32 array `bytes` names. */
  selectLanes(bytes) {
    const indices = decodeArray(Int32Array, bytes, bytes.length >> 2);
    return Array.from(indices, (index) => this.lanes[index] ?? this.getLane(index));
  }

  /** Record that `lane` starts an episode if `isFirst`, or else require that it is in one. */
  enterEpisode(lane, isFirst) {
    if (!(isFirst || lane.isInEpisode)) {
      throw new InvalidArgument("a lane must start an episode before it takes a step.");
    }
    lane.isInEpisode = true;
  }

  async handleMessage({ lane, text }) {
    return { text: String((await this.getLane(lane, "message").instance.message(text)) ?? "") };
  }

  /** A snapshot is a line of JSON with the library's state, and then the user's bytes. */
  async handleSnapshot(request) {
    const { instance, random, savedState } = this.#getSnapshotLane(request);
    const header = JSON.stringify({ random: [...random.state], savedState });
    const userBytes = Buffer.from((await instance.getSnapshot?.()) ?? "");
    return { snapshot: Buffer.concat([Buffer.from(`${header}\n`), userBytes]) };
  }

  async handleRestore(request) {
    const lane = this.#getSnapshotLane(request);
    const headerEnd = request.snapshot.indexOf("\n");
    await loadBytes("snapshot", async () => {
      const header = JSON.parse(request.snapshot.toString("utf8", 0, headerEnd));
      await lane.instance.setSnapshot?.(request.snapshot.subarray(headerEnd + 1));
      lane.random.state.set(header.random);
      Object.assign(lane.savedState, header.savedState);
    });
    lane.isInEpisode = false;
    return {};
  }

  /** Close every instance, even if one throws. */
  async close() {
    await using stack = new AsyncDisposableStack();
    for (const { instance } of this.lanes) stack.defer(() => instance.close?.());
  }

  #getSnapshotLane({ lane }) {
    return this.hasSnapshots
      ? this.getLane(lane)
      : this.getLane(lane, "getSnapshot", "setSnapshot");
  }
}

/** Call `load`, and report its error as invalid bytes of the kind `label`. */
export async function loadBytes(label, load) {
  try {
    await load();
  } catch (error) {
    throw new InvalidArgument(`the ${label} is invalid: ${error.message}`);
  }
}
