import { decodeArray, decodeBatch, encodeArray, encodeBatch } from "./batches.js";
import { InvalidArgument } from "./errors.js";
import { startServer } from "./server.js";
import { FIRST, MID, Session, TERMINATED, TRUNCATED } from "./session.js";
import { encodeSpace } from "./spaces.js";

class EnvironmentSession extends Session {
  static service = "EnvironmentService";
  static requiredMethods = ["reset", "step"];
  static featureMethods = { FEATURE_MESSAGE: ["message"], FEATURE_FRAME: ["render"] };

  handleOpen(request) {
    const options = this.openLanes(request, () => ({}));
    this.task = this.lanes[0].instance.task ?? {};
    const observations = encodeSpace(this.task.observations);
    const task = { ...this.task, observations, actions: encodeSpace(this.task.actions) };
    // Between a stationary task's episodes, its only state is that of its generator.
    this.hasSnapshots ||= Boolean(task.stationary);
    return { options, task, snapshots: this.snapshotSupport, canReseed: true };
  }

  async handleStep(request) {
    const lanes = this.selectLanes(request.lanes);
    const resets = decodeArray(Uint8Array, request.reset, lanes.length);
    const actions = decodeBatch(this.task.actions, request.actions, lanes.length);
    const kinds = new Uint8Array(lanes.length).fill(FIRST);
    const rewards = new Float64Array(lanes.length);
    const results = [];
    for (let row = 0; row < lanes.length; row++) {
      const lane = lanes[row];
      this.enterEpisode(lane, resets[row]);
      if (!resets[row]) this.#checkAction(actions[row]);
      let result = resets[row] ? lane.instance.reset() : lane.instance.step(actions[row]);
      if (result instanceof Promise) result = await result;
      if (result?.observation === undefined) {
        throw new TypeError(`${resets[row] ? "reset" : "step"} must return { observation, ... }.`);
      }
      results.push(result);
      if (resets[row]) continue;
      kinds[row] = result.terminated ? TERMINATED : result.truncated ? TRUNCATED : MID;
      rewards[row] = result.reward;
      lane.isInEpisode = kinds[row] === MID;
    }
    const observations = results.map((result) => result.observation);
    return {
      kinds: encodeArray(kinds),
      rewards: encodeArray(rewards),
      observations: encodeBatch(this.task.observations, observations, "the observation"),
      masks: encodeMasks(results, this.task.actions.count ?? 0),
      info: encodeInfo(results),
    };
  }

  async handleReseed({ lane: index, seed }) {
    const lane = this.getLane(index);
    lane.random.setSeed(seed);
    lane.isInEpisode = false;
    await lane.instance.reseed?.(seed);
    return {};
  }

  async handleFrame({ lane }) {
    const { height, width, pixels } = await this.getLane(lane, "render").instance.render();
    return { height, width, pixels: Buffer.from(pixels) };
  }

  #checkAction(action) {
    const { kind, count } = this.task.actions;
    if (kind === "discrete" && !(action >= 0 && action < count)) {
      throw new InvalidArgument(`action must be from 0 to ${count - 1}, not ${action}.`);
    }
  }
}

function encodeMasks(results, actionCount) {
  if (!results.some((result) => result.allowed)) return undefined;
  const masks = new Uint8Array(results.length * actionCount);
  results.forEach(({ allowed }, row) => {
    const mask = masks.subarray(row * actionCount, (row + 1) * actionCount);
    if (!allowed) mask.fill(1);
    for (const action of allowed ?? []) {
      if (!(Number.isInteger(action) && action in mask)) {
        throw new TypeError(`allowed has ${action}, expected a discrete action's index.`);
      }
      mask[action] = 1;
    }
  });
  return encodeArray(masks);
}

function encodeInfo(results) {
  const columns = new Map();
  results.forEach(({ info }, row) => {
    for (const name in info) {
      if (!columns.has(name)) columns.set(name, new Float64Array(results.length).fill(NaN));
      columns.get(name)[row] = info[name];
    }
  });
  return Object.fromEntries(columns.entries().map(([name, column]) => [name, encodeArray(column)]));
}

export function serveEnvironment(Class, settings = {}) {
  return startServer(EnvironmentSession, Class, settings);
}
