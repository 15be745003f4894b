import { status } from "@grpc/grpc-js";

/** Ends the session with the gRPC status `code`. Any other error is reported as INTERNAL. */
export class StatusError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export class InvalidArgument extends StatusError {
  constructor(message) {
    super(status.INVALID_ARGUMENT, message);
  }
}

export class Diverged extends Error {}
