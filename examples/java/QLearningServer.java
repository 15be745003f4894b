// Tabular Q-learning, for Discrete observations and actions, with one learner in each lane.
// It serves on 127.0.0.1, at the port in its first argument or at a free port.

import com.google.protobuf.ByteString;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.netty.NettyServerBuilder;
import io.grpc.stub.StreamObserver;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.*;
import rlwire.v1.Agent.*;
import rlwire.v1.AgentServiceGrpc;
import rlwire.v1.Server.Description;
import rlwire.v1.TaskOuterClass.StepKind;
import rlwire.v1.TaskOuterClass.Task;

public class QLearningServer extends AgentServiceGrpc.AgentServiceImplBase {
  static final int MAX_LANES = 1024;
  static final int MAX_SESSIONS = 64;
  static final int MAX_TABLE_ENTRIES = 65536;

  /** One run. */
  static class Learner {
    final double[][] table;
    final double alpha;
    final double epsilon;
    final double gamma;
    final SplittableRandom random;
    int lastState;
    int lastAction;

    Learner(int stateCount, int actionCount, Map<String, Double> options, long seed) {
      table = new double[stateCount][actionCount];
      alpha = options.get("alpha");
      epsilon = options.get("epsilon");
      gamma = options.get("gamma");
      random = new SplittableRandom(seed);
    }

    /** `mask` has a 1 for each action that is allowed, or is empty if all are. */
    int step(int kind, double reward, int state, ByteString mask) {
      double[] values = table[state].clone();
      for (int action = 0; action < mask.size(); action++) {
        if (mask.byteAt(action) == 0) values[action] = Double.NEGATIVE_INFINITY;
      }
      if (kind != StepKind.STEP_KIND_FIRST_VALUE) {
        // Truncation is not termination, so a truncated step bootstraps too.
        double nextValue =
            kind == StepKind.STEP_KIND_TERMINATED_VALUE ? 0 : gamma * getMax(values);
        double tdError = reward + nextValue - table[lastState][lastAction];
        table[lastState][lastAction] += alpha * tdError;
      }
      double threshold = random.nextDouble() < epsilon ? -Double.MAX_VALUE : getMax(values);
      int tieCount = 0;
      for (int action = 0; action < values.length; action++) {
        if (values[action] >= threshold && random.nextInt(++tieCount) == 0) lastAction = action;
      }
      lastState = state;
      return lastAction;
    }

    static double getMax(double[] values) {
      return Arrays.stream(values).max().getAsDouble();
    }
  }

  /** One stream of requests. */
  static class Session implements StreamObserver<AgentServiceSessionRequest> {
    final StreamObserver<AgentServiceSessionResponse> responses;
    final List<Learner> learners = new ArrayList<>();
    boolean hasFailed;

    Session(StreamObserver<AgentServiceSessionResponse> responses) {
      this.responses = responses;
    }

    @Override
    public void onNext(AgentServiceSessionRequest request) {
      if (hasFailed) return;
      var response = AgentServiceSessionResponse.newBuilder();
      try {
        if (request.hasOpen()) response.setOpen(open(request.getOpen()));
        else if (request.hasStep()) response.setStep(step(request.getStep()));
        else throw createError(Status.UNIMPLEMENTED, "it implements only open and step.");
        responses.onNext(response.build());
      } catch (StatusRuntimeException error) {
        sendError(error);
      } catch (IndexOutOfBoundsException error) {
        sendError(createInvalidArgumentError("a step has an invalid lane or state."));
      }
    }

    @Override
    public void onError(Throwable error) {} // The client disconnected. Nothing needs freeing.

    @Override
    public void onCompleted() {
      if (!hasFailed) responses.onCompleted();
    }

    void sendError(StatusRuntimeException error) {
      hasFailed = true;
      responses.onError(error);
    }

    AgentOpenResponse open(AgentOpenRequest request) {
      Task task = request.getTask();
      int stateCount = task.getObservations().getDiscrete().getCount();
      int actionCount = task.getActions().getDiscrete().getCount();
      if (!learners.isEmpty()) throw createInvalidArgumentError("open must come only once.");
      if (stateCount < 1 || actionCount < 1) {
        throw createInvalidArgumentError("it needs Discrete observations and actions.");
      }
      long entryCount = (long) stateCount * actionCount;
      if (request.getSeedsCount() > MAX_LANES || entryCount > MAX_TABLE_ENTRIES) {
        String message = String.format(
            "%d lanes of %d table entries were requested, but the limits are %d and %d.",
            request.getSeedsCount(), entryCount, MAX_LANES, MAX_TABLE_ENTRIES);
        throw createError(Status.RESOURCE_EXHAUSTED, message);
      }
      double discount = task.hasDiscount() ? task.getDiscount() : 1;
      var options = new TreeMap<>(Map.of("alpha", 0.5, "epsilon", 0.02, "gamma", discount));
      request.getOptionsMap().forEach((name, text) -> {
        if (!options.containsKey(name)) {
          throw createInvalidArgumentError(
              "it has no option " + name + ". Choose from " + options.keySet() + ".");
        }
        options.put(name, parseFraction(name, text));
      });
      for (long seed : request.getSeedsList()) {
        learners.add(new Learner(stateCount, actionCount, options, seed));
      }
      var response = AgentOpenResponse.newBuilder().setLaneBytes(Double.BYTES * entryCount);
      options.forEach((name, value) -> response.putOptions(name, value.toString()));
      return response.build();
    }

    AgentStepResponse step(AgentStepRequest request) {
      ByteBuffer lanes = wrapArray(request.getLanes());
      ByteBuffer rewards = wrapArray(request.getRewards());
      ByteBuffer states = wrapArray(request.getObservations(0));
      int laneCount = request.getKinds().size();
      ByteBuffer actions = ByteBuffer.allocate(4 * laneCount).order(ByteOrder.LITTLE_ENDIAN);
      for (int i = 0; i < laneCount; i++) {
        Learner learner = learners.get(lanes.getInt(4 * i));
        int kind = request.getKinds().byteAt(i);
        int maskSize = request.getMasks().size() / laneCount;
        ByteString mask = request.getMasks().substring(i * maskSize, (i + 1) * maskSize);
        int action = learner.step(kind, rewards.getDouble(8 * i), states.getInt(4 * i), mask);
        actions.putInt(4 * i, action);
      }
      return AgentStepResponse.newBuilder().addActions(ByteString.copyFrom(actions)).build();
    }
  }

  /** Arrays are little-endian, and a ByteBuffer is big-endian by default. */
  static ByteBuffer wrapArray(ByteString array) {
    return ByteBuffer.wrap(array.toByteArray()).order(ByteOrder.LITTLE_ENDIAN);
  }

  static double parseFraction(String name, String text) {
    try {
      double value = Double.parseDouble(text);
      if (value >= 0 && value <= 1) return value;
    } catch (NumberFormatException error) {
      // Reported below.
    }
    throw createInvalidArgumentError(name + " must be from 0 to 1, not " + text + ".");
  }

  static StatusRuntimeException createInvalidArgumentError(String message) {
    return createError(Status.INVALID_ARGUMENT, message);
  }

  static StatusRuntimeException createError(Status status, String message) {
    return status.withDescription(message).asRuntimeException();
  }

  final Description description = Description.newBuilder()
      .setName("java-q-learning").setVersion("1").setInstanceId(UUID.randomUUID().toString())
      .setMaxLanes(MAX_LANES).setMaxSessions(MAX_SESSIONS).setRepeatable(true).build();

  @Override
  public void describe(
      AgentServiceDescribeRequest request, StreamObserver<AgentServiceDescribeResponse> responses) {
    responses.onNext(AgentServiceDescribeResponse.newBuilder().setDescription(description).build());
    responses.onCompleted();
  }

  @Override
  public StreamObserver<AgentServiceSessionRequest> session(
      StreamObserver<AgentServiceSessionResponse> responses) {
    return new Session(responses);
  }

  public static void main(String[] arguments) throws Exception {
    int port = arguments.length > 0 ? Integer.parseInt(arguments[0]) : 0;
    var server = NettyServerBuilder.forAddress(new InetSocketAddress("127.0.0.1", port))
        .addService(new QLearningServer()).build().start();
    System.out.println("listening on 127.0.0.1:" + server.getPort());
    server.awaitTermination();
  }
}
