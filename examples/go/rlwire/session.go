package rlwire

import (
	"bytes"
	"encoding/gob"
	"io"
	"log"
	"math/rand"

	pb "rlwire/v1"
)

// splitMix is the SplitMix64 generator. The state of Go's default source cannot be saved.
type splitMix uint64

func (s *splitMix) Uint64() uint64 {
	*s += 0x9e3779b97f4a7c15
	bits := uint64(*s)
	bits = (bits ^ bits>>30) * 0xbf58476d1ce4e5b9
	bits = (bits ^ bits>>27) * 0x94d049bb133111eb
	return bits ^ bits>>31
}

func (s *splitMix) Int63() int64 { return int64(s.Uint64() >> 1) }

// Seed mixes seed, which keeps the streams of related seeds apart.
func (s *splitMix) Seed(seed int64) {
	*s = splitMix(seed)
	*s = splitMix(s.Uint64())
}

type metricTotal struct{ Sum, Count float64 }

// laneState is what a snapshot holds.
type laneState struct {
	Random         splitMix
	InactiveRandom splitMix // An agent's generator for evaluation, or for training.
	Metrics        map[string]metricTotal
	UserSnapshot   []byte
}

type lane[Instance any] struct {
	laneState
	instance    Instance
	isInEpisode bool
}

// session holds what the sessions of agents and environments share.
type session[Instance any] struct {
	lanes                           []*lane[Instance]
	hasSnapshots                    bool
	observationLeaves, actionLeaves []Space
}

// openLanes constructs an instance for each of seeds, and returns the effective options.
func (s *session[Instance]) openLanes(
	texts map[string]string, seeds []uint64, create func(*lane[Instance], Context) Instance,
) map[string]string {
	options := &Options{requested: texts, effective: map[string]string{}}
	var shared any
	for _, seed := range seeds {
		l := &lane[Instance]{}
		l.Random.Seed(int64(seed))
		l.InactiveRandom.Seed(^int64(seed))
		l.instance = create(l, Context{options, rand.New(&l.Random), seed, &shared})
		s.lanes = append(s.lanes, l)
		options.rejectUnread()
	}
	_, s.hasSnapshots = any(s.lanes[0].instance).(Snapshotter)
	return options.effective
}

func (s *session[Instance]) getSnapshotSupport() pb.SnapshotSupport {
	if s.hasSnapshots {
		return pb.SnapshotSupport_SNAPSHOT_SUPPORT_BETWEEN_EPISODES
	}
	return pb.SnapshotSupport_SNAPSHOT_SUPPORT_UNSPECIFIED
}

func (s *session[Instance]) getLane(index int) *lane[Instance] {
	if index < 0 || index >= len(s.lanes) {
		Reject("this session has lanes 0 to %d, not %d.", len(s.lanes)-1, index)
	}
	return s.lanes[index]
}

// selectLanes returns the lanes that an int32 array names.
func (s *session[Instance]) selectLanes(data []byte) []*lane[Instance] {
	indices := decodeArray(Int32, data, len(data)/4)
	return mapSlice(indices, func(index float64) *lane[Instance] { return s.getLane(int(index)) })
}

func (l *lane[Instance]) requireEpisode() {
	if !l.isInEpisode {
		Reject("a lane must start an episode before a step.")
	}
}

// requireMethods returns instance as the interface Methods, or ends the session.
func requireMethods[Methods any](instance any) Methods {
	methods, isImplemented := instance.(Methods)
	if !isImplemented {
		panic(errUnimplemented)
	}
	return methods
}

func (s *session[Instance]) handleMessage(request *pb.MessageRequest) *pb.MessageResponse {
	messenger := requireMethods[Messenger](s.getLane(int(request.Lane)).instance)
	return &pb.MessageResponse{Text: messenger.Message(request.Text)}
}

func (s *session[Instance]) getSnapshotLane(index uint32) *lane[Instance] {
	if !s.hasSnapshots {
		panic(errUnimplemented)
	}
	return s.getLane(int(index))
}

func (s *session[Instance]) handleSnapshot(request *pb.SnapshotRequest) *pb.SnapshotResponse {
	l := s.getSnapshotLane(request.Lane)
	state := l.laneState
	if snapshotter, hasState := any(l.instance).(Snapshotter); hasState {
		state.UserSnapshot = snapshotter.GetSnapshot()
	}
	var buffer bytes.Buffer
	if err := gob.NewEncoder(&buffer).Encode(state); err != nil {
		panic(err)
	}
	return &pb.SnapshotResponse{Snapshot: buffer.Bytes()}
}

func (s *session[Instance]) handleRestore(request *pb.RestoreRequest) *pb.RestoreResponse {
	l := s.getSnapshotLane(request.Lane)
	var state laneState
	err := gob.NewDecoder(bytes.NewReader(request.Snapshot)).Decode(&state)
	if snapshotter, hasState := any(l.instance).(Snapshotter); hasState && err == nil {
		err = snapshotter.SetSnapshot(state.UserSnapshot)
	}
	if err != nil {
		Reject("the snapshot is invalid: %v", err)
	}
	state.UserSnapshot = nil
	l.laneState, l.isInEpisode = state, false
	return &pb.RestoreResponse{}
}

func (s *session[Instance]) closeLanes() {
	for _, l := range s.lanes {
		if closer, isCloser := any(l.instance).(io.Closer); isCloser {
			if err := closer.Close(); err != nil {
				log.Println("Close failed:", err)
			}
		}
	}
}
