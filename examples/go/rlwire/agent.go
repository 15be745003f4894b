package rlwire

import (
	"context"
	"math"

	"google.golang.org/grpc"

	pb "rlwire/v1"
)

// ServeAgent serves the agents that create returns, and prints "listening on ADDRESS". The address
// is the program's first argument, or else a free port of 127.0.0.1. It never returns.
func ServeAgent[T Agent](create func(AgentContext) T, settings Settings) {
	service := &agentService{
		server: createServer[T](settings),
		create: func(context AgentContext) Agent { return create(context) },
	}
	listenAndServe(func(server *grpc.Server) { pb.RegisterAgentServiceServer(server, service) })
}

type agentService struct {
	pb.UnimplementedAgentServiceServer
	*server
	create func(AgentContext) Agent
}

func (a *agentService) Describe(
	ctx context.Context, _ *pb.AgentServiceDescribeRequest,
) (*pb.AgentServiceDescribeResponse, error) {
	return &pb.AgentServiceDescribeResponse{Description: a.description}, checkToken(ctx)
}

func (a *agentService) Session(stream pb.AgentService_SessionServer) error {
	s := &agentSession{service: a, isLearning: true, metricNames: map[string]bool{}}
	return serveStream(stream.Context(), a.server, stream.Recv, stream.Send, s.handleRequest, s.closeLanes)
}

type agentSession struct {
	session[Agent]
	service     *agentService
	allActions  []int
	metricNames map[string]bool
	isLearning  bool
}

func (s *agentSession) handleRequest(
	request *pb.AgentServiceSessionRequest,
) *pb.AgentServiceSessionResponse {
	s.service.checkOrder(request.GetOpen() != nil, request.GetOpen().GetSeeds(), len(s.lanes))
	var response pb.AgentServiceSessionResponse
	switch r := request.Request.(type) {
	case *pb.AgentServiceSessionRequest_Open:
		response.Response = &pb.AgentServiceSessionResponse_Open{Open: s.handleOpen(r.Open)}
	case *pb.AgentServiceSessionRequest_Step:
		response.Response = &pb.AgentServiceSessionResponse_Step{Step: s.handleStep(r.Step)}
	case *pb.AgentServiceSessionRequest_Message:
		response.Response = &pb.AgentServiceSessionResponse_Message{Message: s.handleMessage(r.Message)}
	case *pb.AgentServiceSessionRequest_Values:
		response.Response = &pb.AgentServiceSessionResponse_Values{Values: s.handleValues(r.Values)}
	case *pb.AgentServiceSessionRequest_SetLearning:
		result := s.handleSetLearning(r.SetLearning)
		response.Response = &pb.AgentServiceSessionResponse_SetLearning{SetLearning: result}
	case *pb.AgentServiceSessionRequest_GetState:
		result := &pb.GetStateResponse{State: s.getStateHolder(r.GetState.Lane).GetState()}
		response.Response = &pb.AgentServiceSessionResponse_GetState{GetState: result}
	case *pb.AgentServiceSessionRequest_SetState:
		if err := s.getStateHolder(r.SetState.Lane).SetState(r.SetState.State); err != nil {
			Reject("the state is invalid: %v", err)
		}
		response.Response = &pb.AgentServiceSessionResponse_SetState{SetState: &pb.SetStateResponse{}}
	case *pb.AgentServiceSessionRequest_Snapshot:
		result := s.handleSnapshot(r.Snapshot)
		response.Response = &pb.AgentServiceSessionResponse_Snapshot{Snapshot: result}
	case *pb.AgentServiceSessionRequest_Restore:
		response.Response = &pb.AgentServiceSessionResponse_Restore{Restore: s.handleRestore(r.Restore)}
	case *pb.AgentServiceSessionRequest_TakeMetrics:
		result := s.handleTakeMetrics(r.TakeMetrics)
		response.Response = &pb.AgentServiceSessionResponse_TakeMetrics{TakeMetrics: result}
	default:
		panic(errUnimplemented)
	}
	return &response
}

func (s *agentSession) handleOpen(request *pb.AgentOpenRequest) *pb.AgentOpenResponse {
	task := decodeTask(request.Task)
	checkKind("observations", task.Observations, s.service.settings.Observations)
	checkKind("actions", task.Actions, s.service.settings.Actions)
	s.observationLeaves, s.actionLeaves = listLeaves(task.Observations), listLeaves(task.Actions)
	for action := 0; action < task.Actions.Count; action++ {
		s.allActions = append(s.allActions, action)
	}
	options := s.openLanes(request.Options, request.Seeds, func(l *lane[Agent], context Context) Agent {
		createMetric := func(name string) func(float64) { return s.createMetric(l, name) }
		return s.service.create(AgentContext{context, task, createMetric})
	})
	return &pb.AgentOpenResponse{
		Options:           options,
		Snapshots:         s.getSnapshotSupport(),
		Logs:              len(s.metricNames) > 0,
		IgnoresStepBudget: true,
	}
}

func checkKind(role string, space Space, expected Kind) {
	if expected != "" && space.Kind != expected {
		Reject("it needs %s %s, not %s.", expected, role, space.Kind)
	}
}

func (s *agentSession) handleStep(request *pb.AgentStepRequest) *pb.AgentStepResponse {
	lanes := s.selectLanes(request.Lanes)
	kinds := decodeArray(Uint8, request.Kinds, len(lanes))
	rewards := decodeArray(Float64, request.Rewards, len(lanes))
	observations := decodeBatch(s.observationLeaves, request.Observations, len(lanes))
	var masks []float64
	if len(request.Masks) > 0 {
		masks = decodeArray(Uint8, request.Masks, len(lanes)*len(s.allActions))
	}
	response := &pb.AgentStepResponse{}
	actions := make([]Value, len(lanes))
	for row, l := range lanes {
		kind := pb.StepKind(kinds[row])
		if kind != pb.StepKind_STEP_KIND_FIRST {
			l.requireEpisode()
		}
		switch allowed := s.listAllowedActions(masks, row); kind {
		case pb.StepKind_STEP_KIND_FIRST:
			actions[row] = l.instance.Start(observations[row], allowed)
		case pb.StepKind_STEP_KIND_TERMINATED:
			l.instance.End(rewards[row])
		default:
			actions[row] = l.instance.Step(rewards[row], observations[row], allowed)
		}
		l.isInEpisode = kind < pb.StepKind_STEP_KIND_TERMINATED
		if reporter, reports := l.instance.(DivergenceReporter); reports && reporter.HasDiverged() {
			l.isInEpisode = false
			response.DivergedLanes = append(response.DivergedLanes, littleEndian.Uint32(request.Lanes[4*row:]))
		}
		if !l.isInEpisode {
			actions[row] = createZeros(s.actionLeaves)
		}
	}
	response.Actions = encodeBatch(s.actionLeaves, actions, "the action")
	return response
}

func (s *agentSession) listAllowedActions(masks []float64, row int) (allowed []int) {
	for _, action := range s.allActions {
		if masks == nil {
			break
		} else if masks[row*len(s.allActions)+action] != 0 {
			allowed = append(allowed, action)
		}
	}
	if allowed == nil { // The task has no masks, or an episode's last mask is empty.
		return s.allActions
	}
	return allowed
}

func (s *agentSession) handleValues(request *pb.ValuesRequest) *pb.ValuesResponse {
	l := s.getLane(int(request.Lane))
	getter := requireMethods[ValueGetter](l.instance)
	if request.Count > maxElements {
		Reject("count is %d, expected at most %d.", request.Count, maxElements)
	}
	random := l.Random
	var values []float64
	for _, observation := range decodeBatch(s.observationLeaves, request.Observations, int(request.Count)) {
		values = append(values, getter.GetValues(observation)...)
	}
	l.Random = random
	return &pb.ValuesResponse{Values: encodeArray(Float64, values)}
}

func (s *agentSession) handleSetLearning(request *pb.SetLearningRequest) *pb.SetLearningResponse {
	for _, l := range s.lanes {
		setter := requireMethods[LearningSetter](l.instance)
		if request.Learning != s.isLearning {
			l.Random, l.InactiveRandom = l.InactiveRandom, l.Random // Evaluation has its own numbers.
			setter.SetLearning(request.Learning)
		}
	}
	s.isLearning = request.Learning
	return &pb.SetLearningResponse{}
}

func (s *agentSession) getStateHolder(index uint32) StateHolder {
	return requireMethods[StateHolder](s.getLane(int(index)).instance)
}

func (s *agentSession) createMetric(l *lane[Agent], name string) func(float64) {
	s.metricNames[name] = true
	return func(value float64) {
		if l.Metrics == nil {
			l.Metrics = map[string]metricTotal{}
		}
		if total := l.Metrics[name]; s.isLearning {
			l.Metrics[name] = metricTotal{total.Sum + value, total.Count + 1}
		}
	}
}

func (s *agentSession) handleTakeMetrics(request *pb.TakeMetricsRequest) *pb.TakeMetricsResponse {
	lanes := s.selectLanes(request.Lanes)
	response := &pb.TakeMetricsResponse{Metrics: map[string][]byte{}}
	for name := range s.metricNames {
		response.Metrics[name] = encodeArray(Float64, mapSlice(lanes, func(l *lane[Agent]) float64 {
			if total, isLogged := l.Metrics[name]; isLogged {
				return total.Sum / total.Count
			}
			return math.NaN()
		}))
	}
	for _, l := range lanes {
		l.Metrics = nil
	}
	return response
}
