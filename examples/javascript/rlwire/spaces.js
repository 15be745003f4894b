// Spaces, and their conversion to and from the messages of task.proto.
import { InvalidArgument } from "./errors.js";

const MAX_ELEMENTS = 2 ** 25;

function countElements(shape) {
  const size = shape.reduce((product, length) => product * length, 1);
  if (size > MAX_ELEMENTS) {
    throw new InvalidArgument(`a space has ${size} elements, expected at most ${MAX_ELEMENTS}.`);
  }
  return size;
}

function expandBound(bound, size) {
  const values = typeof bound === "number" ? [bound] : Array.from(bound);
  if (values.length !== 1 && values.length !== size) {
    throw new InvalidArgument(`a box has ${values.length} bounds, expected 1 or ${size}.`);
  }
  return values.length === size ? values : Array(size).fill(values[0]);
}

export function box(low, high, shape = [low.length ?? high.length ?? 1], dtype = "float64") {
  const size = countElements(shape);
  const bounds = { low: expandBound(low, size), high: expandBound(high, size) };
  return { kind: "box", ...bounds, shape, size, dtype };
}

export function discrete(count) {
  return { kind: "discrete", count };
}

export function multiDiscrete(counts) {
  return { kind: "multiDiscrete", counts, size: counts.length };
}

export function multiBinary(size) {
  return { kind: "multiBinary", size };
}

export function text(maxLength, characters, minLength = 0) {
  return { kind: "text", minLength, maxLength, characters };
}

export function tuple(...parts) {
  return { kind: "tuple", parts };
}

export function dict(partsByKey) {
  return { kind: "dict", keys: Object.keys(partsByKey), parts: Object.values(partsByKey) };
}

/** Convert a space to a Space message. */
export function encodeSpace(space) {
  switch (space?.kind) {
    case "box": {
      const compress = (bounds) => (new Set(bounds).size === 1 ? [bounds[0]] : bounds);
      const { shape, low, high } = space;
      const dataType = `DATA_TYPE_${space.dtype.toUpperCase()}`;
      return { box: { dataType, shape, low: compress(low), high: compress(high) } };
    }
    case "multiBinary":
      return { multiBinary: { shape: [space.size] } };
    case "discrete":
    case "multiDiscrete":
    case "text":
      return { [space.kind]: space };
    case "tuple":
    case "dict": {
      const parts = space.parts.map((part, i) => ({ ...encodeSpace(part), name: space.keys?.[i] }));
      return { [space.kind]: { parts } };
    }
    default:
      throw new TypeError(`the task has the space ${space}, expected one such as discrete(2).`);
  }
}

/** Convert a Space message to a space. */
export function decodeSpace(message) {
  const fields = message?.[message.kind];
  switch (message?.kind) {
    case "box": {
      const name = String(fields.dataType).replace("DATA_TYPE_", "").toLowerCase();
      return box(fields.low, fields.high, fields.shape, name === "unspecified" ? "float64" : name);
    }
    case "discrete":
      countElements([fields.count]);
      return discrete(fields.count);
    case "multiDiscrete":
      return multiDiscrete(fields.counts);
    case "multiBinary":
      return multiBinary(countElements(fields.shape));
    case "text":
      return text(fields.maxLength, fields.characters, fields.minLength);
    case "tuple":
      return tuple(...fields.parts.map(decodeSpace));
    case "dict": {
      const keys = fields.parts.map((part) => part.name);
      return { kind: "dict", keys, parts: fields.parts.map(decodeSpace) };
    }
    default:
      throw new InvalidArgument("the task has a space that is missing or of an unknown kind.");
  }
}
