import { decodeArray, decodeBatch, encodeArray, encodeBatch, IGNORED } from "./batches.js";
import { Diverged, InvalidArgument } from "./errors.js";
import { Random } from "./random.js";
import { startServer } from "./server.js";
import { FIRST, loadBytes, Session, TERMINATED } from "./session.js";
import { decodeSpace } from "./spaces.js";

const FEATURE_METHODS = {
  FEATURE_MESSAGE: ["message"],
  FEATURE_VALUES: ["getValues"],
  FEATURE_LEARNING: ["setLearning"],
  FEATURE_STATE: ["getState", "setState"],
};
const EVALUATION_STREAM = 1;

class AgentSession extends Session {
  static service = "AgentService";
  static requiredMethods = ["start", "step", "end"];
  static featureMethods = FEATURE_METHODS;
  #isLearning = true;
  #metricNames = new Set();

  handleOpen(request) {
    const task = decodeTask(request.task ?? {});
    for (const name of ["observations", "actions"]) {
      const expectedKind = this.settings[name] ?? task[name].kind;
      if (task[name].kind !== expectedKind) {
        throw new InvalidArgument(`it needs ${expectedKind} ${name}, not ${task[name].kind}.`);
      }
    }
    this.task = task;
    this.allActions = Object.freeze([...Array(task.actions.count ?? 0).keys()]);
    const options = this.openLanes(request, (lane) => {
      lane.savedState.inactiveRandom = [...new Random(lane.seed, EVALUATION_STREAM).state];
      lane.savedState.metrics = {};
      return { task, createMetric: (name) => this.#createMetric(lane, name) };
    });
    const logs = this.#metricNames.size > 0;
    return { options, logs, snapshots: this.snapshotSupport, ignoresStepBudget: true };
  }

  async handleStep(request) {
    const lanes = this.selectLanes(request.lanes);
    const kinds = decodeArray(Uint8Array, request.kinds, lanes.length);
    const rewards = decodeArray(Float64Array, request.rewards, lanes.length);
    const observations = decodeBatch(this.task.observations, request.observations, lanes.length);
    const maskSize = lanes.length * this.allActions.length;
    const masks = request.masks.length ? decodeArray(Uint8Array, request.masks, maskSize) : null;
    const actions = lanes.map(() => IGNORED);
    const divergedLanes = [];
    for (let row = 0; row < lanes.length; row++) {
      const lane = lanes[row];
      const kind = kinds[row];
      const allowed = masks ? this.#listAllowedActions(masks, row) : this.allActions;
      this.enterEpisode(lane, kind === FIRST);
      lane.isInEpisode = kind < TERMINATED;
      try {
        let action;
        if (kind === FIRST) action = lane.instance.start(observations[row], allowed);
        else if (kind === TERMINATED) action = lane.instance.end(rewards[row], observations[row]);
        else action = lane.instance.step(rewards[row], observations[row], allowed);
        if (action instanceof Promise) action = await action;
        if (lane.isInEpisode) actions[row] = action;
      } catch (error) {
        if (!(error instanceof Diverged)) throw error;
        divergedLanes.push(this.lanes.indexOf(lane));
      }
    }
    return { actions: encodeBatch(this.task.actions, actions, "the action"), divergedLanes };
  }

  async handleValues({ lane: index, count, observations }) {
    const { instance, random } = this.getLane(index, "getValues");
    const randomState = random.state.slice();
    const rows = [];
    for (const observation of decodeBatch(this.task.observations, observations, count)) {
      const values = await instance.getValues(observation);
      rows.push(typeof values === "number" ? [values] : Array.from(values));
    }
    random.state.set(randomState);
    return { values: encodeArray(Float64Array.from(rows.flat())) };
  }

  async handleSetLearning({ learning }) {
    this.getLane(0, "setLearning");
    if (learning === this.#isLearning) return {};
    this.#isLearning = learning;
    for (const { instance, random, savedState } of this.lanes) {
      const activeState = [...random.state]; // Evaluation has its own random numbers.
      random.state.set(savedState.inactiveRandom);
      savedState.inactiveRandom = activeState;
      await instance.setLearning(learning);
    }
    return {};
  }

  async handleGetState({ lane }) {
    const { instance } = this.getLane(lane, ...FEATURE_METHODS.FEATURE_STATE);
    return { state: Buffer.from(await instance.getState()) };
  }

  async handleSetState({ lane, state }) {
    const { instance } = this.getLane(lane, ...FEATURE_METHODS.FEATURE_STATE);
    await loadBytes("state", () => instance.setState(state));
    return {};
  }

  handleTakeMetrics(request) {
    const lanes = this.selectLanes(request.lanes);
    const metrics = {};
    for (const name of this.#metricNames) {
      const entries = lanes.map(({ savedState }) => savedState.metrics[name]);
      const means = Float64Array.from(entries, (entry) => (entry ? entry.sum / entry.count : NaN));
      metrics[name] = encodeArray(means);
    }
    for (const { savedState } of lanes) savedState.metrics = {};
    return { metrics };
  }

  #createMetric({ savedState }, name) {
    this.#metricNames.add(name);
    return (value) => {
      if (!this.#isLearning) return;
      const entry = (savedState.metrics[name] ??= { sum: 0, count: 0 });
      entry.sum += value;
      entry.count += 1;
    };
  }

  #listAllowedActions(masks, row) {
    const offset = row * this.allActions.length;
    const allowed = this.allActions.filter((action) => masks[offset + action]);
    return allowed.length ? allowed : this.allActions; // An episode's last mask may be empty.
  }
}

function decodeTask(message) {
  return {
    observations: decodeSpace(message.observations),
    actions: decodeSpace(message.actions),
    discount: message.discount ?? 1,
    minReward: message.minReward ?? -Infinity,
    maxReward: message.maxReward ?? Infinity,
    stepLimit: message.stepLimit,
    continuing: message.continuing,
    stationary: message.stationary,
  };
}

export function serveAgent(Class, settings = {}) {
  return startServer(AgentSession, Class, settings);
}
