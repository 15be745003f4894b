export type DataType = `float${16 | 32 | 64}` | `${"" | "u"}int${8 | 16 | 32 | 64}` | "bool";

/** An array of numbers. A value is flat, in row-major order, and so are `low` and `high`. */
export interface Box {
  kind: "box";
  low: number[];
  high: number[];
  shape: number[];
  size: number;
  dtype: DataType;
}

/** One of `count` choices. A value is an index from 0. */
export interface Discrete {
  kind: "discrete";
  count: number;
}

/** An array of choices. A value has an index from 0 for each of `counts`. */
export interface MultiDiscrete {
  kind: "multiDiscrete";
  counts: number[];
  size: number;
}

/** An array of `size` flags, each 0 or 1. */
export interface MultiBinary {
  kind: "multiBinary";
  size: number;
}

/** A string of `characters`. */
export interface Text {
  kind: "text";
  minLength: number;
  maxLength: number;
  characters: string;
}

/** A value is an array with one item for each of `parts`. */
export interface Tuple {
  kind: "tuple";
  parts: Space[];
}

/** A value is an object with one property for each of `keys`. */
export interface Dict {
  kind: "dict";
  keys: string[];
  parts: Space[];
}

export type Space = Box | Discrete | MultiDiscrete | MultiBinary | Text | Tuple | Dict;

/** Numbers that the library passes to you: a typed array, which you may keep. */
export interface Numbers extends ArrayLike<number>, Iterable<number> {}

/** Each bound is one number, or one for each element. The default `shape` follows the bounds. */
export function box(
  low: number | ArrayLike<number>,
  high: number | ArrayLike<number>,
  shape?: number[],
  dtype?: DataType,
): Box;
export function discrete(count: number): Discrete;
export function multiDiscrete(counts: number[]): MultiDiscrete;
export function multiBinary(size: number): MultiBinary;
export function text(maxLength: number, characters: string, minLength?: number): Text;
export function tuple(...parts: Space[]): Tuple;
export function dict(partsByKey: Record<string, Space>): Dict;

/** The problem that an environment poses. task.proto describes each field. */
export interface Task<Observations extends Space = Space, Actions extends Space = Space> {
  observations: Observations;
  actions: Actions;
  discount?: number;
  minReward?: number;
  maxReward?: number;
  /** rlwire truncates episodes after this many steps. */
  stepLimit?: number;
  /** True if episodes never terminate. */
  continuing?: boolean;
  /** True if no state but that of `random` persists between episodes. */
  stationary?: boolean;
}

/** The options of `-A` or `-E`. The constructor must read each one, or it is rejected. */
export interface Options {
  getNumber(name: string, defaultValue: number, min?: number, max?: number): number;
  getInteger(name: string, defaultValue: number, min?: number, max?: number): number;
  getBoolean(name: string, defaultValue: boolean): boolean;
  getText(name: string, defaultValue: string): string;
}

/** The run's generator. The library seeds it, and saves it in snapshots. */
export interface Random {
  /** A number from `low`, which defaults to 0, up to but excluding `high`, which defaults to 1. */
  uniform(low?: number, high?: number): number;
  /** An integer from 0 to `count` - 1. */
  integer(count: number): number;
  choose<Item>(items: ArrayLike<Item>): Item;
}

/** The argument of a constructor, which is called once for each run. */
export interface Context {
  options: Options;
  random: Random;
  /** For a library that has its own generator. */
  seed: number;
  /** Call `create` once, and return its result to all runs of the session. Do not modify it. */
  getShared<Shared>(create: () => Shared): Shared;
}

export interface AgentContext<
  Observations extends Space = Space,
  Actions extends Space = Space,
> extends Context {
  task: Required<Task<Observations, Actions>>;
  /** Declare a metric, and return a function that logs a value. The results get their means. */
  createMetric(name: string): (value: number) => void;
}

type Result<Value> = Value | Promise<Value>;

/** The methods that agents and environments may both have. Any method may be `async`. */
export interface Component {
  message?(text: string): Result<string>;
  /** With `setSnapshot`, lets a run resume. It is called between episodes. */
  getSnapshot?(): Result<Uint8Array | string>;
  /** Throw if `snapshot` is invalid. */
  setSnapshot?(snapshot: Uint8Array): Result<void>;
  close?(): Result<void>;
}

/** One run's learner. `allowed` lists the discrete actions that the task's mask allows. */
export interface Agent<Observation = any, Action = any> extends Component {
  /** Start an episode, and return its first action. */
  start(observation: Observation, allowed: readonly number[]): Result<Action>;
  /** Learn, and return the next action. At a time limit, that action is ignored. */
  step(reward: number, observation: Observation, allowed: readonly number[]): Result<Action>;
  /** Learn from a step that reached a terminal state. */
  end(reward: number, observation: Observation): Result<void>;
  /** For evaluation. While `learning` is false, act greedily and do not learn. */
  setLearning?(learning: boolean): Result<void>;
  /** With `setState`, serves `--save-agents` and `--load`. */
  getState?(): Result<Uint8Array | string>;
  /** Throw if `state` is invalid. */
  setState?(state: Uint8Array): Result<void>;
  /** Return the value of each action, or of the state. */
  getValues?(observation: Observation): Result<ArrayLike<number> | number>;
}

export interface ResetResult<Observation = any> {
  observation: Observation;
  /** The discrete actions that may be chosen next. The default is all. */
  allowed?: readonly number[];
  /** The values in an episode's last step become metrics. */
  info?: Record<string, number>;
}

export interface StepResult<Observation = any> extends ResetResult<Observation> {
  reward: number;
  terminated?: boolean;
  truncated?: boolean;
}

/** An image with the red, green and blue bytes of each pixel, from the top row. */
export interface Frame {
  height: number;
  width: number;
  pixels: Uint8Array;
}

/** One run's simulator. */
export interface Environment<Observation = any, Action = any> extends Component {
  task: Task;
  reset(): Result<ResetResult<Observation>>;
  step(action: Action): Result<StepResult<Observation>>;
  render?(): Result<Frame>;
  /** Reseed any generator other than `random`. It is called before an evaluation. */
  reseed?(seed: number): Result<void>;
}

export interface ServerSettings {
  /** The default is the class's name. */
  name?: string;
  /** Change it whenever results would change. The default is "1". */
  version?: string;
  /** Set it to false unless the seed determines the run. */
  repeatable?: boolean;
  /** Set it if steps are slow, so that each run and each copy gets its own session. */
  isolated?: boolean;
  /** The runs in one session. The default is 1,024. For a rig, set both limits to 1. */
  maxLanes?: number;
  /** The default is 64. */
  maxSessions?: number;
  /** The default is the program's first argument, or else a free port of 127.0.0.1. */
  address?: string;
}

export interface AgentSettings extends ServerSettings {
  /** Reject a task with another kind of observations. */
  observations?: Space["kind"];
  /** Reject a task with another kind of actions. */
  actions?: Space["kind"];
}

export interface RunningServer {
  address: string;
  close(): void;
}

/** Serve an agent's class, and print "listening on ADDRESS". */
export function serveAgent<Observations extends Space, Actions extends Space>(
  Class: new (context: AgentContext<Observations, Actions>) => Agent,
  settings?: AgentSettings,
): Promise<RunningServer>;

/** Serve an environment's class, and print "listening on ADDRESS". */
export function serveEnvironment(
  Class: new (context: Context) => Environment,
  settings?: ServerSettings,
): Promise<RunningServer>;

/** Throw it from a constructor to reject the task or an option. */
export class InvalidArgument extends Error {
  constructor(message: string);
}

/** Throw it from `step` or `end` to end the run as diverged. */
export class Diverged extends Error {}
