package rlwire

import (
	"bytes"
	"context"
	"math"

	"google.golang.org/grpc"

	pb "rlwire/v1"
)

// ServeEnvironment is like ServeAgent, for environments.
func ServeEnvironment[T Environment](create func(Context) T, settings Settings) {
	service := &environmentService{
		server: createServer[T](settings),
		create: func(_ *lane[Environment], context Context) Environment { return create(context) },
	}
	listenAndServe(func(server *grpc.Server) { pb.RegisterEnvironmentServiceServer(server, service) })
}

type environmentService struct {
	pb.UnimplementedEnvironmentServiceServer
	*server
	create func(*lane[Environment], Context) Environment
}

func (e *environmentService) Describe(
	ctx context.Context, _ *pb.EnvironmentServiceDescribeRequest,
) (*pb.EnvironmentServiceDescribeResponse, error) {
	return &pb.EnvironmentServiceDescribeResponse{Description: e.description}, checkToken(ctx)
}

func (e *environmentService) Session(stream pb.EnvironmentService_SessionServer) error {
	s := &environmentSession{service: e}
	return serveStream(stream.Context(), e.server, stream.Recv, stream.Send, s.handleRequest, s.closeLanes)
}

type environmentSession struct {
	session[Environment]
	service     *environmentService
	actionCount int // 0 unless the actions are discrete.
}

func (s *environmentSession) handleRequest(
	request *pb.EnvironmentServiceSessionRequest,
) *pb.EnvironmentServiceSessionResponse {
	s.service.checkOrder(request.GetOpen() != nil, request.GetOpen().GetSeeds(), len(s.lanes))
	var response pb.EnvironmentServiceSessionResponse
	switch r := request.Request.(type) {
	case *pb.EnvironmentServiceSessionRequest_Open:
		response.Response = &pb.EnvironmentServiceSessionResponse_Open{Open: s.handleOpen(r.Open)}
	case *pb.EnvironmentServiceSessionRequest_Step:
		response.Response = &pb.EnvironmentServiceSessionResponse_Step{Step: s.handleStep(r.Step)}
	case *pb.EnvironmentServiceSessionRequest_Message:
		result := s.handleMessage(r.Message)
		response.Response = &pb.EnvironmentServiceSessionResponse_Message{Message: result}
	case *pb.EnvironmentServiceSessionRequest_Frame:
		response.Response = &pb.EnvironmentServiceSessionResponse_Frame{Frame: s.handleFrame(r.Frame)}
	case *pb.EnvironmentServiceSessionRequest_Snapshot:
		result := s.handleSnapshot(r.Snapshot)
		response.Response = &pb.EnvironmentServiceSessionResponse_Snapshot{Snapshot: result}
	case *pb.EnvironmentServiceSessionRequest_Restore:
		result := s.handleRestore(r.Restore)
		response.Response = &pb.EnvironmentServiceSessionResponse_Restore{Restore: result}
	case *pb.EnvironmentServiceSessionRequest_Reseed:
		response.Response = &pb.EnvironmentServiceSessionResponse_Reseed{Reseed: s.handleReseed(r.Reseed)}
	default:
		panic(errUnimplemented)
	}
	return &response
}

func (s *environmentSession) handleOpen(request *pb.EnvironmentOpenRequest) *pb.EnvironmentOpenResponse {
	options := s.openLanes(request.Options, request.Seeds, s.service.create)
	task := s.lanes[0].instance.Task()
	s.observationLeaves, s.actionLeaves = listLeaves(task.Observations), listLeaves(task.Actions)
	s.actionCount = task.Actions.Count
	// Between a stationary task's episodes, its only state is that of its generator.
	s.hasSnapshots = s.hasSnapshots || task.Stationary
	return &pb.EnvironmentOpenResponse{
		Options: options, Task: encodeTask(task), Snapshots: s.getSnapshotSupport(), CanReseed: true,
	}
}

func (s *environmentSession) handleStep(request *pb.EnvironmentStepRequest) *pb.EnvironmentStepResponse {
	lanes := s.selectLanes(request.Lanes)
	resets := decodeArray(Uint8, request.Reset_, len(lanes))
	actions := decodeBatch(s.actionLeaves, request.Actions, len(lanes))
	response := &pb.EnvironmentStepResponse{Kinds: make([]byte, len(lanes))}
	timesteps := make([]Timestep, len(lanes))
	rewards := make([]float64, len(lanes))
	for row, l := range lanes {
		kind := pb.StepKind_STEP_KIND_FIRST
		if resets[row] != 0 {
			timesteps[row] = l.instance.Reset()
		} else {
			l.requireEpisode()
			s.checkAction(actions[row])
			timesteps[row] = l.instance.Step(actions[row])
			kind, rewards[row] = getStepKind(timesteps[row]), timesteps[row].Reward
		}
		response.Kinds[row] = byte(kind)
		l.isInEpisode = kind < pb.StepKind_STEP_KIND_TERMINATED
	}
	observations := mapSlice(timesteps, func(timestep Timestep) Value { return timestep.Observation })
	response.Observations = encodeBatch(s.observationLeaves, observations, "the observation")
	response.Rewards = encodeArray(Float64, rewards)
	response.Masks = encodeMasks(timesteps, s.actionCount)
	response.Info = encodeInfo(timesteps)
	return response
}

func (s *environmentSession) checkAction(action Value) {
	if s.actionCount > 0 && (action.Index() < 0 || action.Index() >= s.actionCount) {
		Reject("action must be from 0 to %d, not %d.", s.actionCount-1, action.Index())
	}
}

func getStepKind(timestep Timestep) pb.StepKind {
	if timestep.Terminated {
		return pb.StepKind_STEP_KIND_TERMINATED
	} else if timestep.Truncated {
		return pb.StepKind_STEP_KIND_TRUNCATED
	}
	return pb.StepKind_STEP_KIND_MID
}

func encodeMasks(timesteps []Timestep, actionCount int) (masks []byte) {
	for row, timestep := range timesteps {
		if len(timestep.Allowed) == 0 {
			continue
		} else if masks == nil {
			masks = bytes.Repeat([]byte{1}, len(timesteps)*actionCount)
		}
		mask := make([]byte, actionCount)
		for _, action := range timestep.Allowed {
			mask[action] = 1
		}
		copy(masks[row*actionCount:], mask)
	}
	return masks
}

func encodeInfo(timesteps []Timestep) map[string][]byte {
	columns := map[string][]byte{}
	for _, timestep := range timesteps {
		for name := range timestep.Info {
			if columns[name] == nil {
				columns[name] = encodeArray(Float64, mapSlice(timesteps, func(each Timestep) float64 {
					if value, isSet := each.Info[name]; isSet {
						return value
					}
					return math.NaN()
				}))
			}
		}
	}
	return columns
}

func (s *environmentSession) handleReseed(request *pb.ReseedRequest) *pb.ReseedResponse {
	l := s.getLane(int(request.Lane))
	l.Random.Seed(int64(request.Seed))
	l.isInEpisode = false
	if reseeder, hasGenerator := l.instance.(Reseeder); hasGenerator {
		reseeder.Reseed(request.Seed)
	}
	return &pb.ReseedResponse{}
}

func (s *environmentSession) handleFrame(request *pb.FrameRequest) *pb.FrameResponse {
	height, width, pixels := requireMethods[Renderer](s.getLane(int(request.Lane)).instance).Render()
	return &pb.FrameResponse{Height: uint32(height), Width: uint32(width), Pixels: pixels}
}
