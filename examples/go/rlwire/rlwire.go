// Package rlwire serves an agent or an environment to rlwire.
//
// The library constructs one instance for each run, and offers the optional requests for which that
// instance's type has methods. A panic in a method ends only its session.
package rlwire

import "math/rand"

// Agent is one run's learner. allowed lists the discrete actions that may be chosen.
type Agent interface {
	// Start begins an episode, and returns its first action.
	Start(observation Value, allowed []int) Value
	// Step learns, and returns the next action. At a time limit, that action is ignored.
	Step(reward float64, observation Value, allowed []int) Value
	// End learns from a step that reached a terminal state.
	End(reward float64)
}

// LearningSetter is an agent that can be evaluated. While learning is false, it acts greedily and
// does not learn.
type LearningSetter interface{ SetLearning(learning bool) }

// StateHolder is an agent that serves --save-agents and --load.
type StateHolder interface {
	GetState() []byte
	SetState(state []byte) error
}

// ValueGetter is an agent that returns the value of each action, or of the state.
type ValueGetter interface {
	GetValues(observation Value) []float64
}

// DivergenceReporter is an agent whose run ends as diverged once HasDiverged returns true.
type DivergenceReporter interface{ HasDiverged() bool }

// Environment is one run's simulator.
type Environment interface {
	Task() Task
	Reset() Timestep
	Step(action Value) Timestep
}

// Timestep is the result of Reset or Step.
type Timestep struct {
	Observation           Value
	Reward                float64
	Terminated, Truncated bool
	Allowed               []int              // Empty means all actions.
	Info                  map[string]float64 // The values in an episode's last step become metrics.
}

// Renderer is an environment that returns the red, green and blue bytes of each pixel, from the
// top row.
type Renderer interface {
	Render() (height, width int, pixels []byte)
}

// Reseeder is an environment with a generator other than the context's. It is reseeded before an
// evaluation.
type Reseeder interface{ Reseed(seed uint64) }

// Snapshotter is an agent or an environment that lets a run resume. It is called between episodes.
type Snapshotter interface {
	GetSnapshot() []byte
	SetSnapshot(snapshot []byte) error
}

// Messenger is an agent or an environment that responds to a free-text message.
type Messenger interface{ Message(text string) string }

// Context is the argument of a constructor, which is called once for each run. An instance that is
// an io.Closer is closed with its session.
type Context struct {
	Options *Options
	Random  *rand.Rand // The library seeds it, and saves it in snapshots.
	Seed    uint64     // For a library that has its own generator.
	shared  *any
}

// GetShared calls create once, and returns its result to all runs of the session.
func (c Context) GetShared(create func() any) any {
	if *c.shared == nil {
		*c.shared = create()
	}
	return *c.shared
}

// AgentContext is the argument of an agent's constructor.
type AgentContext struct {
	Context
	Task Task
	// CreateMetric declares a metric, and returns a function that logs a value. The results get
	// their means.
	CreateMetric func(name string) func(value float64)
}

// Settings describe a server. Only Name is required.
type Settings struct {
	Name                  string
	Version               string // Change it whenever results would change. The default is "1".
	Observations, Actions Kind   // An agent rejects a task with other kinds of spaces.
	NotRepeatable         bool   // Set it unless the seed determines the run.
	Isolated              bool   // Set it if steps are slow, so that each run gets its own session.
	MaxLanes              int    // The runs in one session. The default is 1,024.
	MaxSessions           int    // The default is 64. For a rig, set both limits to 1.
}
