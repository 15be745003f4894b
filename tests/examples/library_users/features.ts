// Uses every feature of the library. The environment variable ROLE selects what it serves.
import * as rlwire from "rlwire";

/** It counts its calls of `step` in training. */
class Counter {
  count = 0;

  message(text: string) {
    return `${text} ${this.count}`;
  }

  getSnapshot() {
    return String(this.count);
  }

  setSnapshot(snapshot: Uint8Array) {
    this.count = JSON.parse(new TextDecoder().decode(snapshot));
  }
}

/** It returns a composite observation as its action, and otherwise acts at random. */
class EchoAgent extends Counter implements rlwire.Agent {
  isLearning = true;
  random: rlwire.Random;
  logReward: (value: number) => void;

  constructor({ task, random, createMetric }: rlwire.AgentContext) {
    super();
    if (!["discrete", "dict"].includes(task.actions.kind)) throw new rlwire.InvalidArgument("no.");
    this.random = random;
    this.logReward = createMetric("seen");
  }

  async start(observation: unknown, allowed: readonly number[]) {
    return allowed.length ? this.random.choose(allowed) : observation;
  }

  step(reward: number, observation: unknown, allowed: readonly number[]) {
    if (this.isLearning) this.count++;
    this.logReward(reward);
    return this.start(observation, allowed);
  }

  end() {}

  setLearning(learning: boolean) {
    this.isLearning = learning;
  }

  getState() {
    return this.getSnapshot();
  }

  setState(state: Uint8Array) {
    this.setSnapshot(state);
  }

  getValues() {
    return this.count + this.random.integer(1);
  }
}

/** With `echo`, it returns each action as the observation. Otherwise it has masks. */
class EchoEnvironment extends Counter implements rlwire.Environment {
  task: rlwire.Task;
  random: rlwire.Random;
  isEcho: boolean;

  constructor({ options, random }: rlwire.Context) {
    super();
    this.random = random;
    this.isEcho = options.getBoolean("echo", false);
    const composite = rlwire.dict({
      a: rlwire.box(-1, 1, [2], "float32"),
      b: rlwire.tuple(rlwire.text(5, "xyé"), rlwire.discrete(3)),
      c: rlwire.multiDiscrete([2, 5]),
      d: rlwire.multiBinary(2),
      e: rlwire.box(-9, 9, [1], "int64"),
    });
    const space = this.isEcho ? composite : rlwire.discrete(4);
    this.task = { observations: space, actions: space, discount: 0.5 };
  }

  reset() {
    const zeros = { a: [0, 0], b: ["", 0], c: [0, 0], d: [0, 0], e: 0 };
    return this.isEcho ? { observation: zeros } : { observation: 0, allowed: [1, 3] };
  }

  async step(action: unknown) {
    if (action === 0) throw new Error("action 0 is masked");
    this.count++;
    const allowed = this.isEcho ? undefined : [1, 3];
    const truncated = this.count % 3 === 0;
    const info = { count: this.count };
    return { observation: action, reward: this.random.uniform(), truncated, allowed, info };
  }

  render() {
    return { height: 1, width: 1, pixels: Uint8Array.of(1, 2, 3) };
  }
}

if (process.env.ROLE === "agent") rlwire.serveAgent(EchoAgent);
else rlwire.serveEnvironment(EchoEnvironment);
