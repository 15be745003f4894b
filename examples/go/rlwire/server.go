package rlwire

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"runtime/debug"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "rlwire/v1"
)

const maxMessageBytes = 128 << 20

// sessionError is the value of a panic that ends a session with its own status.
type sessionError struct{ error }

var errUnimplemented = sessionError{status.Error(codes.Unimplemented, "it lacks this request.")}

// Reject ends the session with INVALID_ARGUMENT, and does not return. Call it from a constructor to
// reject the task or an option.
func Reject(format string, values ...any) {
	panic(sessionError{status.Errorf(codes.InvalidArgument, format, values...)})
}

// server holds what both services share.
type server struct {
	settings     Settings
	description  *pb.Description
	sessionCount atomic.Int32
}

// createServer describes a server of instances of T, whose methods determine its features.
func createServer[T any](settings Settings) *server {
	var instanceID [16]byte
	if _, err := rand.Read(instanceID[:]); err != nil {
		exitWithError(err)
	}
	description := &pb.Description{
		Name:        settings.Name,
		Version:     getOrDefault(settings.Version, "1"),
		InstanceId:  fmt.Sprintf("%x", instanceID),
		MaxLanes:    uint32(getOrDefault(settings.MaxLanes, 1024)),
		MaxSessions: uint32(getOrDefault(settings.MaxSessions, 64)),
		Repeatable:  !settings.NotRepeatable,
		Isolated:    settings.Isolated,
	}
	for feature, isImplemented := range []bool{
		pb.Feature_FEATURE_MESSAGE:  hasMethods[T, Messenger](),
		pb.Feature_FEATURE_VALUES:   hasMethods[T, ValueGetter](),
		pb.Feature_FEATURE_LEARNING: hasMethods[T, LearningSetter](),
		pb.Feature_FEATURE_STATE:    hasMethods[T, StateHolder](),
		pb.Feature_FEATURE_FRAME:    hasMethods[T, Renderer](),
	} {
		if isImplemented {
			description.Features = append(description.Features, pb.Feature(feature))
		}
	}
	return &server{settings: settings, description: description}
}

func getOrDefault[T comparable](value, defaultValue T) T {
	if value == *new(T) {
		return defaultValue
	}
	return value
}

func hasMethods[T, Methods any]() bool {
	_, isImplemented := any(*new(T)).(Methods)
	return isImplemented
}

// checkToken returns an error unless the call has the token in RLWIRE_TOKEN, or that is empty.
func checkToken(ctx context.Context) error {
	token := strings.TrimSpace(os.Getenv("RLWIRE_TOKEN"))
	headers, _ := metadata.FromIncomingContext(ctx)
	authorization := strings.Join(headers.Get("authorization"), ",")
	if token == "" || subtle.ConstantTimeCompare([]byte(authorization), []byte("Bearer "+token)) == 1 {
		return nil
	}
	return status.Error(codes.Unauthenticated, "it needs the token in its RLWIRE_TOKEN.")
}

func checkCount(label string, count int, limit uint32) {
	if count < 1 || count > int(limit) {
		message := fmt.Sprintf("it holds 1 to %d %s, not %d.", limit, label, count)
		panic(sessionError{status.Error(codes.ResourceExhausted, message)})
	}
}

// checkOrder validates a request in a session that has laneCount lanes. An open request has seeds.
func (s *server) checkOrder(isOpen bool, seeds []uint64, laneCount int) {
	if isOpen != (laneCount == 0) {
		Reject("open must come first, and only once.")
	} else if isOpen {
		checkCount("lanes in a session", len(seeds), s.description.MaxLanes)
	}
}

// serveStream responds to each request, and converts a panic to the stream's status.
func serveStream[Request, Response any](
	ctx context.Context, s *server, receive func() (Request, error), send func(Response) error,
	handleRequest func(Request) Response, closeLanes func(),
) (err error) {
	if err := checkToken(ctx); err != nil {
		return err
	}
	defer s.sessionCount.Add(-1)
	defer func() {
		switch value := recover().(type) {
		case nil:
		case sessionError:
			err = value.error
		default:
			log.Printf("a session failed: %v\n%s", value, debug.Stack())
			err = status.Error(codes.Internal, fmt.Sprint(value))
		}
	}()
	defer closeLanes()
	checkCount("sessions", int(s.sessionCount.Add(1)), s.description.MaxSessions)
	for err == nil {
		var request Request
		if request, err = receive(); err == nil {
			err = send(handleRequest(request))
		}
	}
	if err == io.EOF {
		return nil
	}
	return err
}

func listenAndServe(register func(*grpc.Server)) {
	address := "127.0.0.1:0"
	if len(os.Args) > 1 {
		address = os.Args[1]
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		exitWithError(err)
	}
	server := grpc.NewServer(grpc.MaxRecvMsgSize(maxMessageBytes))
	register(server)
	fmt.Println("listening on", listener.Addr())
	exitWithError(server.Serve(listener))
}

func exitWithError(err error) {
	fmt.Fprintln(os.Stderr, "error:", err)
	os.Exit(1)
}
